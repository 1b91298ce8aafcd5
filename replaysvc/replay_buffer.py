"""A ring of transitions for DQN, SAC and TD3, as a view on a table."""

import contextlib
import functools
import multiprocessing.util
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from replaysvc import limits
from replaysvc.client import store as stores
from replaysvc.client.query import check_keys, make_draw
from replaysvc.client.table import Table
from replaysvc.client.transition_reader import TransitionReader
from replaysvc.client.transition_writer import TransitionWriter
from replaysvc.client.values import as_array
from replaysvc.client.writer import Writer, check_worker
from replaysvc.errors import Closed, InvalidRequest, SchemaError, quoted
from replaysvc.policies import Fifo, Selector, Uniform
from replaysvc.tensors import to_host
from replaysvc.transitions import MAX_SPAN, Transitions
from replaysvc.v1 import replay_pb2 as pb

_PRIORITY_FLOOR = 1e-6  # so that a transition with no error can still be drawn
_DELIVERY_SECONDS = 5  # a sample with a shorter timeout still sees the buffer's own adds


class ReplayBuffer:
    """Give it a `capacity` in rows for a temporary store of its own, or any `table`.

    `n_step`, `gamma` and `frame_stack` apply when sampling, so the buffers on one table may differ
    in them. `obs_keys` names the observation in a table that was written some other way. `timeout`
    bounds how long `add`, `flush` and `close` wait. It is thread-safe. On a table from `connect`
    it can be pickled or forked, and each process then writes streams of its own.
    """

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
    ) -> None:
        self.n_step = limits.check_int("n_step", n_step, 1, MAX_SPAN)
        self.gamma = limits.check_float("gamma", gamma, 0, 1)
        self.frame_stack = limits.check_int("frame_stack", frame_stack, 1, MAX_SPAN)
        self._worker = check_worker(worker)
        self._obs_keys = _check_obs_keys(obs_keys)
        self._timeout = limits.check_timeout(timeout)
        self._reader: TransitionReader | None = None
        self._streams: dict[int, dict[int | None, TransitionWriter]] = {}  # by process, then by `env`
        self._closed = False
        self._discard: Callable[[], object] | None = None
        if table is None:
            table = self._temporary_table(capacity, selector)
        elif not isinstance(table, Table):
            raise InvalidRequest(f"table must be a replaysvc.Table, not {quoted(table)}.")
        elif capacity is not None or selector is not None:
            raise InvalidRequest("A table has its own capacity and selector: give them to create_table.")
        self.table = table

    def _temporary_table(self, capacity: int | None, selector: Selector | None) -> Table:
        if capacity is None:
            raise InvalidRequest("A ReplayBuffer needs a capacity, or a table= to work on.")
        # One transition takes two rows.
        capacity = limits.check_int("capacity", capacity, 2, limits.CAPACITY)
        if isinstance(selector, Fifo):
            raise InvalidRequest("A ReplayBuffer draws at random, so its selector cannot be Fifo().")
        with contextlib.ExitStack() as undo:
            directory = tempfile.mkdtemp(prefix="replaysvc-buffer-")
            undo.callback(shutil.rmtree, directory, ignore_errors=True)
            store = undo.enter_context(stores.open(directory))
            table = store.create_table("transitions", capacity, selector=selector or Uniform())
            # Unlike weakref.finalize, this runs when a child of multiprocessing exits, and never in a fork.
            self._discard = multiprocessing.util.Finalize(self, _unwind, (undo.pop_all(),), exitpriority=1)
        return table

    def __repr__(self) -> str:
        return f"<replaysvc.ReplayBuffer of {self.n_step}-step transitions on {self.table!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._discard is not None:
            raise InvalidRequest(
                "A ReplayBuffer with a temporary store belongs to one process. To share one, run "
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
    ) -> None:
        """Copy one transition. Number several environments with `env`, and each gets its own stream."""
        self._check_open()
        streams = self._streams.setdefault(os.getpid(), {})
        if env is not None:
            env = limits.check_int("env", env, 0, limits.STREAMS)
        if (stream := streams.get(env)) is None:
            worker = self._worker if env is None else f"{self._worker}/{env}"
            stream = streams.setdefault(env, TransitionWriter(self.table, worker, self._timeout))
        stream.add(obs, action, reward, next_obs, terminated, truncated)

    def _writers(self) -> list[Writer]:
        return [stream.writer for stream in list(self._streams.get(os.getpid(), {}).values())]

    def flush(self, timeout: float | None = None) -> None:
        """Return once every transition and priority so far can be sampled and is on stable storage."""
        self._check_open()
        remaining = _countdown(self._timeout if timeout is None else timeout)
        for writer in self._writers():
            writer.flush(remaining())
        self.table.flush(remaining())

    def close(self) -> None:
        """Flush and end its streams. A temporary store is deleted."""
        if self._discard is not None:
            self._discard()
        else:
            for writer in self._writers():
                writer.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or self._discard is not None:
            self.close()
            return
        self._closed = True
        for writer in self._writers():
            writer.__exit__(kind, error, traceback)  # bounded, and it does not hide the error

    # Sampling

    def _wait_for_own_adds(self, remaining: Callable[[], float]) -> None:
        self._check_open()
        for writer in self._writers():
            writer._wait_until_visible(max(remaining(), _DELIVERY_SECONDS))

    def __len__(self) -> int:
        """The transitions that can be drawn."""
        self._wait_for_own_adds(_countdown(self._timeout))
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
        """Draw transitions. It waits while there are none, or while a rate limit holds it back."""
        draw, remaining = make_draw(self.table.name, batch_size, mode, seed, beta), _countdown(timeout)
        request, reader = self._prepare(draw, replace, remaining, patient=timeout is not None)
        return reader.decode(*self.table._draw_transitions(request, remaining()), self.frame_stack)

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
        """Like `sample`, but endless and drawn a few batches ahead. `close()` ends it."""
        draw = make_draw(self.table.name, batch_size, mode, seed, beta)
        request, reader = self._prepare(draw, replace, _countdown(timeout), patient=timeout is not None)
        with contextlib.closing(self.table._transition_series(request, timeout)) as series:
            for reply in series:
                yield reader.decode(*reply, request.frame_stack)

    def _prepare(
        self, draw: pb.Draw, replace: bool, remaining: Callable[[], float], *, patient: bool
    ) -> tuple[pb.TransitionsRequest, TransitionReader]:
        request = pb.TransitionsRequest(
            draw=draw,
            n_step=self.n_step,
            gamma=self.gamma,
            frame_stack=self.frame_stack,
            without_replacement=not replace,
        )
        self._wait_for_own_adds(remaining)
        if self._reader is None:
            if not replace and not patient and not len(self):
                raise InvalidRequest(
                    f"{draw.batch_size} transitions cannot be drawn without replacement: the buffer has none."
                )
            self._reader = TransitionReader(self._wait_for_fields(remaining()), self._obs_keys)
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
        """Set each transition's priority to `abs(td_error)` plus 1e-6. Later samples see it."""
        self._check_open()
        if not isinstance(transitions, Transitions):
            raise InvalidRequest(
                f"update_priorities takes what sample returned, not {type(transitions).__name__}."
            )
        errors, rows = as_array("td_errors", to_host(td_errors)), len(transitions)
        if errors.shape not in ((rows,), (rows, 1)):
            raise SchemaError(f"td_errors must have shape ({rows},) or ({rows}, 1), not {errors.shape}.")
        priorities = np.abs(errors).astype(np.float64).reshape(rows) + _PRIORITY_FLOOR
        self.table.update(transitions.step_ids, priorities=priorities)


def _check_obs_keys(obs_keys: str | Iterable[str] | None) -> str | tuple[str, ...]:
    names = check_keys("obs_keys", "obs" if obs_keys is None else obs_keys)
    if not names:
        raise InvalidRequest("obs_keys must name at least one field.")
    return names[0] if obs_keys is None or isinstance(obs_keys, str) else names


def _countdown(timeout: float | None) -> Callable[[], float]:
    """What is left of one timeout that several waits share."""
    deadline = time.monotonic() + limits.check_timeout(timeout)
    return lambda: max(0.0, deadline - time.monotonic())


def _unwind(cleanup: contextlib.ExitStack) -> None:
    # The garbage collector may run on one of the store's own threads, which closing it waits for.
    if threading.current_thread().name.startswith("replaysvc"):
        threading.Thread(target=cleanup.close, daemon=False).start()
    else:
        cleanup.close()
