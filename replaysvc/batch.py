"""A batch of windows."""

from collections.abc import Iterator, Mapping
from typing import Any

from replaysvc.schema import Array
from replaysvc.tensors import to_tensors


class Batch(dict[str, Array]):
    """Maps each field to an array of shape (windows, steps, ...). The arrays are the caller's own."""

    step_ids: Array  # uint8, (windows, steps, 20)
    probability: Array  # the rest have one entry a window
    weight: Array
    online: Array
    long_term: Array
    segment: int = 0

    def torch(self, device: Any = None, *, pin_memory: bool = False) -> "Batch":
        """This batch with tensors for its fields and `weight`. On the CPU they share the arrays' memory."""
        batch = make_batch(to_tensors(self, device, pin_memory=pin_memory), **vars(self))
        if hasattr(self, "weight"):
            batch.weight = to_tensors(self.weight, device, pin_memory=pin_memory)
        return batch


def make_batch(fields: Mapping[str, Array], **attributes: Any) -> Batch:
    batch = Batch(fields)
    vars(batch).update(attributes)
    return batch


def segments(batch: Batch, length: int, context: int) -> Iterator[Batch]:
    """Cut windows into segments of `context + length` steps that overlap by `context`."""
    count = (batch.step_ids.shape[1] - context) // length
    if count == 1:
        yield batch
        return
    for segment in range(count):
        steps = slice(segment * length, (segment + 1) * length + context)
        yield make_batch(
            {name: array[:, steps].copy() for name, array in batch.items()},
            step_ids=batch.step_ids[:, steps].copy(),
            segment=segment,
            **{
                name: getattr(batch, name).copy() for name in ("probability", "weight", "online", "long_term")
            },
        )
