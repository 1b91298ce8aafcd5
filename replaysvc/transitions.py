"""A batch of n-step transitions."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from replaysvc.nested import map_leaves
from replaysvc.schema import Array
from replaysvc.tensors import as_index, to_tensors

MAX_SPAN = 4096  # the most that n_step and frame_stack may be
_NUMBERS = ("reward", "terminated", "truncated", "discount", "weight")


@dataclass(eq=False)
class Transitions:
    """Each value has one row a transition. The target is always `reward + discount * V(next_obs)`."""

    obs: Any  # an array or a dict of arrays, like `action` and `next_obs`
    action: Any
    reward: Any  # float32: the discounted sum of k <= n_step rewards
    next_obs: Any  # the observation k steps on
    terminated: Any
    truncated: Any  # the episode ended there without terminating
    discount: Any  # float32: gamma ** k, or 0 after termination
    weight: Any  # float32: the importance weight
    probability: Array
    long_term: Array
    step_ids: Array  # uint8, (rows, 20): of the row after each observation, which holds its priority

    def __len__(self) -> int:
        return len(self.step_ids)

    def torch(
        self, device: Any = None, *, pin_memory: bool = False, action_column: bool = False
    ) -> "Transitions":
        """Tensors that are ready for a loss: float32 rewards and flags, and int64 discrete actions.

        `action_column` gives scalar actions the shape (rows, 1), for `gather`. On the CPU, whatever
        keeps its dtype shares the arrays' memory.
        """

        def shaped(action: Any) -> Any:
            return as_index(action[:, None] if action_column and action.ndim == 1 else action)

        arrays = {name: getattr(self, name) for name in ("obs", "action", "next_obs", *_NUMBERS)}
        tensors = to_tensors(arrays)
        tensors["action"] = map_leaves(shaped, tensors["action"])
        tensors |= {name: tensors[name].float() for name in _NUMBERS}
        if device is not None or pin_memory:
            tensors = to_tensors(tensors, device, pin_memory=pin_memory)
        return dataclasses.replace(self, **tensors)

    def pin_memory(self) -> "Transitions":
        """The hook that `DataLoader(pin_memory=True)` calls."""
        return self.torch(pin_memory=True)
