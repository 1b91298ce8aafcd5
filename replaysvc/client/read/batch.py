"""A batch of windows."""

from collections.abc import Iterator, Mapping
from typing import Any

from replaysvc.client.tensors import to_tensors
from replaysvc.core.schema import Array


class Batch(dict[str, Array]):
    """A dict with an array of shape (windows, steps, ...) for each field. The arrays are the caller's own.

    Attributes:
        step_ids: uint8 of shape (windows, steps, 20), for `Table.update`.
        probability: Each window's chance in one draw.
        weight: Each window's importance weight, to multiply its loss by. It is 1 without priorities.
        online: Whether each window came from the online queue.
        long_term: Whether each window came from the reservoir.
        segment: Its place among the `consec` segments that `Table.batches` cuts a window into.
    """

    step_ids: Array
    probability: Array
    weight: Array
    online: Array
    long_term: Array
    segment: int = 0

    def torch(self, device: Any = None, *, pin_memory: bool = False) -> "Batch":
        """Convert to tensors.

        Args:
            device: Where to put them. On the CPU, those that keep their dtype share the arrays' memory.
            pin_memory: Whether to copy them through pinned memory, where CUDA is available.

        Returns:
            A `Batch` with tensors for its fields and `weight`. Its `step_ids` stay an array.

        Raises:
            ReplayError: PyTorch is not installed, or lacks a field's dtype.
        """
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
