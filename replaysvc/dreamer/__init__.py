"""A stand-in for DreamerV3's `embodied.replay.Replay`. It needs neither that package nor JAX."""

from replaysvc.dreamer.replay import Replay

__all__ = ["Replay"]
