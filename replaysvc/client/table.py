"""A table, as its users see it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from replaysvc import limits, wire
from replaysvc.batch import Batch, make_batch
from replaysvc.client import lifetime
from replaysvc.client.assembly import Layout
from replaysvc.client.batches import Batches
from replaysvc.client.description import warn_of_unused_mutable
from replaysvc.client.interrupts import shield, shielded
from replaysvc.client.link import Link
from replaysvc.client.pipeline import Pipeline
from replaysvc.client.prefetch import Prefetcher
from replaysvc.client.query import WindowQuery, check_selection, make_draw, numbered
from replaysvc.client.update import Update
from replaysvc.client.writer import Writer, check_worker
from replaysvc.codec import Bytes
from replaysvc.errors import quoted, warn
from replaysvc.nested import KeyPath
from replaysvc.schema import Schema, Spec
from replaysvc.settings import Settings
from replaysvc.v1 import replay_pb2 as pb

_TRANSITION_BATCHES_AHEAD = 4


@dataclass(frozen=True)
class StreamInfo:
    id: int
    worker: int | str
    ranges: tuple[tuple[int, int], ...]  # the [start, stop) in the FIFO: one, unless damage left gaps
    long_term: tuple[tuple[int, int], ...]  # the splices in the reservoir
    open: bool  # whether a writer is connected

    @property
    def start(self) -> int:
        return self.ranges[0][0] if self.ranges else 0

    @property
    def stop(self) -> int:
        return self.ranges[-1][1] if self.ranges else 0


class Table:
    """Streams of steps with the same fields. It is thread-safe, and from `connect` it can be pickled."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.name = link.name

    def __repr__(self) -> str:
        return f"<replaysvc.Table {self.name!r} at {self._link.transport.name}>"

    def __bool__(self) -> bool:
        return True  # or `if table:` would ask the server for its length

    def __len__(self) -> int:
        return self.count_windows(1)

    @property
    def settings(self) -> Settings:
        """The arguments of `create_table` that are in force."""
        return self._link.describe().settings.shown()

    @property
    def fields(self) -> dict[str, Spec]:
        """Each field's dtype and shape. Empty until the first step."""
        description = self._link.describe()
        return dict(description.schema.specs) if description.has_fields else {}

    def configure(self, **changes: Any) -> None:
        """Change settings, named as in `create_table`. A smaller capacity evicts at once.

        With no changes, it divides the capacity anew among this store's servers.
        """
        description = self._link.describe()
        settings = description.settings.with_changes(changes)
        if "mutable" in changes and description.has_fields:
            warn_of_unused_mutable(settings, description.schema.fields)
        plain = settings.to_plain()
        request = pb.ConfigureTableRequest(
            table=self.name,
            settings=json.dumps({key: plain.get(key) for key in changes}),
            shards=0 if changes else 1,  # a store of shards puts in its own number
        )
        self._link.describe("ConfigureTable", request)

    def stats(self) -> dict[str, Any]:
        return self._link.stats()

    def count_windows(self, length: int, *, within_episode: bool = False) -> int:
        """The valid starts for windows of `length` steps, in the FIFO."""
        length = limits.check_int("length", length, 1, limits.CAPACITY)
        if within_episode:
            self._warn_unless_episodes_are_marked()
        request = pb.CountRequest(table=self.name, length=length, within_episode=bool(within_episode))
        return int(self._link.ask("Count", request).count)

    def _warn_unless_episodes_are_marked(self) -> None:
        description = self._link.known(lambda known: known.has_fields)
        if description.has_fields and not description.schema.episode_flags:
            warn(
                f"The table {quoted(self.name)} has no field is_first, is_last or is_terminal with one "
                "value a step, so each stream counts as one episode, and samples may cross real ones."
            )

    def streams(self) -> list[StreamInfo]:
        """The streams that have steps, oldest first."""
        return [
            StreamInfo(
                stream.id,
                wire.worker_from_wire(stream.worker),
                tuple((span.start, span.stop) for span in stream.live),
                tuple((span.start, span.stop) for span in stream.long_term),
                stream.open,
            )
            for stream in self._link.ask("ListStreams").streams
        ]

    def writer(self, worker: int | np.integer[Any] | str = 0, *, timeout: float | None = None) -> Writer:
        """Start a new stream. `timeout` bounds how long each of its calls may wait."""
        return shielded(partial(Writer, self._link.transport, self.name, check_worker(worker), timeout))

    def read(
        self, stream: int | StreamInfo, start: int, stop: int, *, keys: Iterable[str] | None = None
    ) -> Batch:
        """The steps [start, stop) of a stream, with time as the first axis. Sampling is not affected."""
        number = limits.check_int(
            "stream", stream.id if isinstance(stream, StreamInfo) else stream, 0, 2**63 - 1
        )
        start = limits.check_int("start", start, 0, limits.STREAM_STEPS)
        stop = limits.check_int("stop", stop, start, limits.STREAM_STEPS)
        layout = Layout(stop - start, keys=check_selection(keys))
        if start == stop:
            schema = self._link.describe().schema
            fields = schema.select(layout.covering(schema).keys)
            empty = {field.name: np.empty((0, *field.shape), field.dtype) for field in fields}
            return make_batch(empty, step_ids=np.empty((0, 20), np.uint8))
        request = pb.ReadRequest(
            table=self.name, stream=number, start=start, stop=stop, keys=layout.keys, nested_keys=True
        )
        window = self._link.read(request, layout)
        return make_batch({name: array[0] for name, array in window.items()}, step_ids=window.step_ids[0])

    def sample(
        self,
        batch_size: int,
        batch_length: int,
        consec: int = 1,
        context: int = 0,
        *,
        mode: str = "train",
        keys: Iterable[str] | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        mark_first: bool = False,
        within_episode: bool = False,
        context_keys: Iterable[str] = (),
        beta: float | None = None,
    ) -> Batch:
        """Draw `batch_size` windows of `consec * batch_length + context` steps. Waits for data."""
        draw = make_draw(self.name, batch_size, mode, seed, beta)
        query = WindowQuery.checked(
            draw, batch_length, consec, context, keys, context_keys, mark_first, within_episode, timeout
        )
        batch = self._link.sample(query)
        if within_episode:
            self._warn_unless_episodes_are_marked()
        return batch

    def batches(
        self,
        batch_size: int,
        batch_length: int,
        consec: int = 1,
        context: int = 0,
        *,
        mode: str = "train",
        keys: Iterable[str] | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        mark_first: bool = False,
        within_episode: bool = False,
        context_keys: Iterable[str] = (),
        beta: float | None = None,
    ) -> Batches:
        """Like `sample`, but endless, prefetched, and cut into segments of `context + batch_length` steps."""
        draw = make_draw(self.name, batch_size, mode, seed, beta)
        query = WindowQuery.checked(
            draw, batch_length, consec, context, keys, context_keys, mark_first, within_episode, timeout
        )

        def start() -> Prefetcher:
            prefetcher = Prefetcher(self._link, query)
            lifetime.track(self._link.transport, prefetcher)
            return prefetcher

        return Batches(start, self._warn_unless_episodes_are_marked if within_episode else None)

    def update(self, step_ids: Any, values: Mapping[str, Any] | None = None, priorities: Any = None) -> None:
        """Rewrite mutable fields, priorities or both. Inputs are copied, and sent in the background."""
        update = Update(step_ids, values, priorities)
        if update.values:
            self._link.check_update(update)
        self._link.update(update)

    def flush(self, timeout: float | None = None) -> None:
        """Return once every update so far is on stable storage."""
        self._link.flush(limits.check_timeout(timeout))

    # For this package's adapters

    def _import_writer(self, worker: int | str, token: bytes) -> Writer:
        """A writer that the rate limit ignores. The same token resumes its stream, at `position`."""
        return Writer(self._link.transport, self.name, check_worker(worker), None, token=token)

    def _key_paths(self) -> Sequence[KeyPath]:
        return self._link.describe().settings.key_paths or ()

    def _count_transitions(self, frame_stack: int) -> int:
        return int(self._link.ask("Count", pb.CountRequest(table=self.name, frame_stack=frame_stack)).count)

    @shield
    def _draw_transitions(
        self, request: pb.TransitionsRequest, timeout: float | None
    ) -> tuple[pb.Transitions, Sequence[Bytes], Schema]:
        link = self._link
        reply, payload = link.draw(
            "SampleTransitions", request, limits.check_timeout(timeout), link.transport.timeout
        )
        return reply, payload, link.schema(reply.rows.table_id)

    @shield
    def _transition_series(self, template: pb.TransitionsRequest, timeout: float | None) -> Pipeline:
        # A batch drawn ahead would be charged to the rate limit before it is used.
        ahead = 0 if self.settings.limiter and not template.draw.evaluation else _TRANSITION_BATCHES_AHEAD
        self._link.wait_for_updates()
        request_for = partial(numbered, template)
        return Pipeline(self._link, "SampleTransitions", request_for, ahead, limits.check_timeout(timeout))
