"""A replay buffer for TorchRL's collectors, losses and trainers."""

try:
    import tensordict as _  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError("replaysvc.torchrl needs TorchRL: install the `torchrl` extra.") from error

from replaysvc.torchrl.replay_buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
