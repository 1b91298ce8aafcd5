"""A ring of transitions for DQN, SAC and TD3, as a view on a table."""

import functools
from collections.abc import Generator, Hashable, Iterable, Mapping
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from replaysvc.client import lifetime
from replaysvc.client import store as stores
from replaysvc.client.read.dealers import Dealers
from replaysvc.client.read.query import check_keys, make_draw
from replaysvc.client.table import Table
from replaysvc.client.tensors import to_host
from replaysvc.client.values import as_array
from replaysvc.client.write.base_writer import BaseWriter
from replaysvc.client.write.group import WriterGroup, abandon_all, close_all, flush_all
from replaysvc.client.write.update import Update
from replaysvc.client.write.writer import check_worker
from replaysvc.core import limits
from replaysvc.core.errors import Closed, InvalidRequest, SchemaError, quoted
from replaysvc.core.interrupts import shielded
from replaysvc.core.paths import FilePath
from replaysvc.core.policies import Selector
from replaysvc.core.process import PerProcess
from replaysvc.core.retry import Deadline
from replaysvc.learners.batch_writer import BatchWriter, count_environments, flattened
from replaysvc.learners.own_table import open_own_table
from replaysvc.learners.seeds import SeedSeries
from replaysvc.learners.transition_batches import TransitionBatches, TransitionSeries
from replaysvc.learners.transition_reader import TransitionReader
from replaysvc.learners.transition_writer import TransitionWriter
from replaysvc.learners.transitions import Transitions
from replaysvc.v1 import replay_pb2 as pb

_PRIORITY_FLOOR = 1e-6  # so that a transition with no error can still be drawn
_DELIVERY_SECONDS = 5  # a sample with a shorter timeout still sees the buffer's own adds


class ReplayBuffer:
    """A buffer of transitions for DQN, SAC and TD3, on a store of its own or on any table.

    `len(buffer)` is the number of transitions that can be drawn. It is thread-safe. On a table from `connect`
    it can be pickled or forked, and each process then writes streams of its own.

    Args:
        capacity: The steps of its own table. An episode of n transitions takes n + 1.
        n_step: The most rewards that a transition sums. Like the next two, it applies when sampling.
        gamma: The discount, from 0 to 1.
        frame_stack: The frames in each observation. Add single frames.
        selector: That of its own table. None is `Uniform()`.
        table: The table to use, in place of `capacity` and `selector`.
        worker: The label of its streams.
        obs_keys: The observation's field in a table that was written some other way, or a list of fields,
            which makes it a dict. None is "obs".
        timeout: The seconds that `add`, `flush` and `close` may wait, or None for no limit.
        seed: Makes the whole series of its samples repeatable, in this process. None is random.
        directory: Where its own table is kept, and resumed from if it is there. None is a temporary one.

    Raises:
        InvalidRequest: An argument is out of range, or both or neither of `capacity` and `table` are given.
        SettingsError: The directory holds more steps than `capacity`.
        StorageError: The directory is in use or cannot be written to.
    """

    _each_reward = False  # whether `sample` gives a transition's rewards one by one, in place of their sum
    _warns_of_interleaving = True

    def __init__(
        self,
        capacity: int | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        selector: Selector | None = None,
        table: Table | None = None,
        worker: int | np.integer[Any] | str = 0,
        obs_keys: str | Iterable[str] | None = None,
        timeout: float | None = None,
        seed: int | None = None,
        directory: FilePath | None = None,
    ) -> None:
        self.n_step = limits.check_int("n_step", n_step, 1, limits.TRANSITION_SPAN)
        self.gamma = limits.check_float("gamma", gamma, 0, 1)
        self.frame_stack = limits.check_int("frame_stack", frame_stack, 1, limits.TRANSITION_SPAN)
        self._worker = check_worker(worker)
        self._obs_keys = _check_obs_keys(obs_keys)
        self._timeout = limits.check_timeout(timeout)
        self._seeds = SeedSeries(seed)
        self._reader: TransitionReader | None = None
        self._streams: PerProcess[dict[int | None, TransitionWriter]] = PerProcess(dict)  # by `env`
        self._batches: PerProcess[dict[int, BatchWriter]] = PerProcess(dict)  # by their environments
        self._group = PerProcess(WriterGroup)
        self._closed = False
        self._own_store: stores.Store | None = None
        self._temporary = table is None and directory is None
        if table is None:
            self._own_store, table = open_own_table(capacity, selector, directory)
            lifetime.when_collected(self, self._own_store.close).atexit = False
        elif not isinstance(table, Table):
            raise InvalidRequest(f"table must be a replaysvc.Table, not {quoted(table)}.")
        elif capacity is not None or selector is not None:
            raise InvalidRequest("A table has its own capacity and selector: give them to create_table.")
        elif directory is not None:
            raise InvalidRequest("A table is kept by its store, so give either table= or directory=.")
        self.table = table
        self._dealers = Dealers[Transitions]()

    def __repr__(self) -> str:
        return f"<replaysvc.ReplayBuffer of {self.n_step}-step transitions on {self.table!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._own_store is not None:
            raise InvalidRequest(
                "A ReplayBuffer with a store of its own belongs to one process. To share one, run "
                "`replaysvc serve` and pass table= from replaysvc.connect()."
            )
        names = ("table", "n_step", "gamma", "frame_stack", "_worker", "_obs_keys", "_timeout")
        return functools.partial(type(self), **{name.lstrip("_"): getattr(self, name) for name in names}), ()

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("The ReplayBuffer is closed.")

    # Writing

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        env: int | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy one transition. If `obs` is not the previous `next_obs`, a new episode begins.

        Args:
            obs: An array or a number, or a nested dict or tuple of them.
            action: Likewise: the action taken at `obs`.
            reward: One number.
            next_obs: The observation that followed. At an episode's end, the final one.
            terminated: Whether the episode ended in a terminal state.
            truncated: Whether it was cut off, as by a time limit.
            env: With several environments, the number of this one. Each gets a stream of its own.
            extras: Further values to keep with it, by name. Every transition needs the same names.

        Raises:
            SchemaError: A value does not fit the table's fields. Nothing was stored.
            WriteTimeout: There was no room within the buffer's timeout.
            StorageError: The disk is full or failing.
            Closed: The buffer or its store is closed.
        """
        self._check_open()
        streams = self._streams.get()
        if env is not None:
            env = limits.check_int("env", env, 0, limits.STREAMS)
        if (stream := streams.get(env)) is None:
            worker = self._worker if env is None else f"{self._worker}/{env}"
            fresh = TransitionWriter(self.table, worker, self._timeout, self._group.get())
            fresh.warns_of_interleaving = self._warns_of_interleaving
            stream = streams.setdefault(env, fresh)
        try:
            stream.add(obs, action, reward, next_obs, terminated, truncated, extras)
        except SchemaError as error:
            if (count := max(map(_length, (reward, terminated, truncated)))) <= 1:
                raise
            raise SchemaError(
                f"{error} add() takes one transition. For {count} environments at once, use add_batch()."
            ) from None

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Mapping[str, Any] | None = None,
        mask: Any = None,
    ) -> None:
        """Copy a transition of each environment, with no Python work for each: all of them, or none.

        Every value has a leading axis of environments, which is as long in every call. Each environment gets
        a stream of its own. Where `obs` is not the previous `next_obs`, a new episode begins.

        Args:
            obs: An array, or a nested dict or tuple of arrays.
            action: Likewise: the actions taken at `obs`.
            reward: One number for each environment.
            next_obs: The observations that followed. Where an episode ends, its final one.
            terminated: For each, whether its episode ended in a terminal state.
            truncated: For each, whether it was cut off, as by a time limit.
            extras: Further values to keep with them, by name. Every call needs the same names.
            mask: One bool for each environment. Only those marked True add a transition. None is all.

        Raises:
            SchemaError: A value lacks the leading axis, or does not fit the fields. Nothing was stored.
            InvalidRequest: `mask` has another shape or dtype, or there are over 65,536 environments.
            WriteTimeout: There was no room within the buffer's timeout.
            StorageError: The disk is full or failing.
            Closed: The buffer or its store is closed.
        """
        self._check_open()
        count = count_environments(reward)
        transitions = obs, action, reward, next_obs, terminated, truncated, extras
        used = [number for number, batch in self._batches.get().copy().items() if batch.writer.steps]
        if used and count not in used:
            raise SchemaError(f"Earlier batches had {used[0]} environments, but `reward` has {count}.")
        if not used:  # a wrong axis must open no streams
            flattened(count, self.table.fields, *transitions)
        self._batch_writer(count).add(*transitions, mask=mask)

    def _batch_writer(self, count: int) -> BatchWriter:
        self._check_open()
        if (writer := self._batches.get().get(count)) is None:
            fresh = BatchWriter(self.table, count, self._worker, self._timeout, self._group.get())
            writer = self._batches.get().setdefault(count, fresh)
        return writer

    def _own_streams(self) -> list[TransitionWriter | BatchWriter]:
        return [*self._streams.get().values(), *self._batches.get().values()]

    def _writers(self) -> list[BaseWriter]:
        return [stream.writer for stream in self._own_streams()]

    def flush(self, timeout: float | None = None) -> None:
        """Return once every transition and priority so far can be sampled and is on stable storage.

        Args:
            timeout: The seconds to wait. None is the buffer's own timeout.

        Raises:
            WriteTimeout: The timeout passed. The buffer stays open, and keeps sending its steps.
            StorageError: The disk is full or failing. The same holds.
        """
        self._check_open()
        deadline = _deadline(self._timeout if timeout is None else timeout)
        flush_all(self._writers(), deadline.left)
        self.table.flush(deadline.left)

    def close(self) -> None:
        """Flush and end its streams. A store of its own is closed, and deleted if it is temporary.

        Raises:
            WriteTimeout: The buffer's timeout passed. It stays open, and keeps sending its steps.
        """
        if self._temporary or (self._closed and self._own_store is not None):
            self._end()
        elif lifetime.after_interrupt():  # as in a `finally` that Ctrl-C has reached
            self._finish_or_warn()
        else:
            deadline = _deadline(self._timeout)
            # No stream ends before all are flushed, so a close that raises leaves the buffer usable.
            flush_all(self._writers(), deadline.left)
            self._closed = True
            close_all(self._writers(), deadline.left)
            self._end()

    def _end(self) -> None:
        if self._own_store is not None:
            self._own_store.close()
        self._closed = True

    def _finish_or_warn(self) -> None:
        """It is bounded, and does not hide the exception that is on its way out."""
        self._closed = True
        lifetime.finish_or_warn(abandon_all(self._writers()), self._timeout)
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or self._temporary:
            self.close()
        else:
            self._finish_or_warn()

    # Sampling

    def _wait_for_own_adds(self, deadline: Deadline) -> None:
        self._check_open()
        self._group.get().wait_until_visible(max(deadline.left, _DELIVERY_SECONDS))

    def __len__(self) -> int:
        """The transitions that can be drawn."""
        self._wait_for_own_adds(_deadline(self._timeout))
        return self.table._count_transitions(self.frame_stack)

    def sample(
        self,
        batch_size: int = 32,
        *,
        replace: bool = True,
        seed: int | None = None,
        timeout: float | None = None,
        beta: float | None = None,
        mode: str = "train",
    ) -> Transitions:
        """Draw transitions, its own latest among them. It waits while there are none, or under a rate limit.

        Args:
            batch_size: The number of transitions.
            replace: Whether a transition may appear twice in a batch.
            seed: The same seed on the same contents gives the same result. None follows the buffer's seed.
            timeout: The seconds to wait for data, or None for no limit.
            beta: Replaces the selector's exponent of the importance weights, to anneal it.
            mode: "train", or "eval" to leave the priorities and the rate limit alone.

        Returns:
            `Transitions`, with one row for each.

        Raises:
            NotEnoughData: The timeout passed.
            InvalidRequest: An argument is out of range, or too few can be drawn without replacement.
            SchemaError: The table lacks an observation, an action or a reward.
        """
        draw, seconds = (
            make_draw(self.table.name, batch_size, mode, seed, beta),
            limits.check_timeout(timeout),
        )
        kind = (draw.batch_size, draw.evaluation) if seed is None and replace else None
        self._check_open()
        link, patience = self.table._link, max(seconds, _DELIVERY_SECONDS)
        if (dealt := self._dealers.draw(link, kind, self._group.get(), patience, draw)) is not None:
            return dealt
        deadline = Deadline(seconds)
        if self._reader is None:
            self._make_reader(draw, replace, deadline, patient=timeout is not None)
        return shielded(functools.partial(self._sample_plainly, kind, draw, replace, deadline))

    def _sample_plainly(
        self, kind: Hashable, draw: pb.Draw, replace: bool, deadline: Deadline
    ) -> Transitions:
        with self._seeds.seeding(draw):
            while True:
                request, reader = self._prepare(draw, replace, deadline)
                reply, payload, schema = self.table._draw_transitions(request, deadline.left)
                if not reader.lacks_extras_of(schema):
                    break
                self._make_reader(draw, replace, deadline, patient=True)
            if kind:
                self._dealers.start(
                    self.table._link, kind, request, lambda dealer: reader.builder(dealer.schema)
                )
            return reader.decode(reply, payload, schema, self.frame_stack)

    def batches(
        self,
        batch_size: int = 32,
        *,
        replace: bool = True,
        seed: int | None = None,
        timeout: float | None = None,
        beta: float | None = None,
        mode: str = "train",
    ) -> Generator[Transitions, None, None]:
        """Like `sample`, but endless and drawn a few batches ahead, which is faster over a network.

        Args:
            batch_size: The number of transitions.
            replace: Whether a transition may appear twice in a batch.
            seed: The same seed on the same contents gives the same result. None follows the buffer's seed.
            timeout: The seconds to wait for data, or None for no limit.
            beta: Replaces the selector's exponent of the importance weights, to anneal it.
            mode: "train", or "eval" to leave the priorities and the rate limit alone.

        Returns:
            A generator of `Transitions`, which its `close()` ends. Taking a batch raises what `sample` would.
        """

        def start() -> TransitionSeries:
            draw, deadline = make_draw(self.table.name, batch_size, mode, seed, beta), _deadline(timeout)
            self._make_reader(draw, replace, deadline, patient=timeout is not None or bool(self._reader))
            with self._seeds.seeding(draw):
                request, reader = self._prepare(draw, replace, deadline)
            return TransitionSeries(self.table, request, reader, limits.check_timeout(timeout))

        return TransitionBatches(start)

    def _make_reader(self, draw: pb.Draw, replace: bool, deadline: Deadline, *, patient: bool) -> None:
        self._wait_for_own_adds(deadline)
        if not replace and not patient and not len(self):
            raise InvalidRequest(
                f"{draw.batch_size} transitions cannot be drawn without replacement: the buffer has none."
            )
        fields = self._wait_for_fields(deadline.left)
        own_paths = next(filter(None, (stream.nesting.key_paths for stream in self._own_streams())), [])
        reader = TransitionReader(fields, self._obs_keys, self.table._key_paths() or own_paths)
        self.table._warn_unless_episodes_are_marked()
        self._reader = reader

    def _prepare(
        self, draw: pb.Draw, replace: bool, deadline: Deadline
    ) -> tuple[pb.TransitionsRequest, TransitionReader]:
        request = pb.TransitionsRequest(
            draw=draw,
            n_step=self.n_step,
            gamma=self.gamma,
            frame_stack=self.frame_stack,
            without_replacement=not replace,
            each_reward=self._each_reward,
        )
        self._wait_for_own_adds(deadline)
        assert self._reader is not None
        self._reader.name_fields(request)
        return request, self._reader

    def _wait_for_fields(self, timeout: float) -> Iterable[str]:
        if fields := self.table.fields:
            return fields
        # A draw of no fields in eval mode waits on the server for a first transition, and changes nothing.
        draw = make_draw(self.table.name, 1, "eval", None, None)
        self.table._draw_transitions(pb.TransitionsRequest(draw=draw, n_step=1, frame_stack=1), timeout)
        return self.table.fields

    def update_priorities(self, transitions: Transitions, td_errors: Any) -> None:
        """Set each transition's priority to its absolute error plus 1e-6. Later samples see it.

        Args:
            transitions: What `sample` returned, as arrays or as tensors.
            td_errors: One number for each, of shape (rows,) or (rows, 1), on any device.

        Raises:
            SchemaError: The errors have another shape, or one is NaN. Nothing was changed.
            InvalidRequest: `transitions` is something else.
        """
        self._check_open()
        if not isinstance(transitions, Transitions):
            raise InvalidRequest(
                f"update_priorities takes what sample returned, not {type(transitions).__name__}."
            )
        errors, rows = as_array("td_errors", to_host(td_errors)), len(transitions)
        if errors.shape not in ((rows,), (rows, 1)):
            raise SchemaError(f"td_errors must have shape ({rows},) or ({rows}, 1), not {errors.shape}.")
        priorities = np.abs(errors).astype(np.float64).reshape(rows) + _PRIORITY_FLOOR
        update = Update(transitions.step_ids, None, priorities)
        self._dealers.prioritize(self.table._link, update, self._group.get())


def _check_obs_keys(obs_keys: str | Iterable[str] | None) -> str | tuple[str, ...]:
    names = check_keys("obs_keys", "obs" if obs_keys is None else obs_keys)
    if not names:
        raise InvalidRequest("obs_keys must name at least one field.")
    return names[0] if obs_keys is None or isinstance(obs_keys, str) else names


def _length(value: Any) -> int:
    """That of an array's first axis, or of a list. It is 1 for anything else."""
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else 1


def _deadline(timeout: float | None) -> Deadline:
    return Deadline(limits.check_timeout(timeout))
