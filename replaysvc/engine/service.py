"""The proto's calls, carried out on an engine. Both transports end here, so they cannot differ."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from replaysvc.codec import Bytes
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, ReplayError, Unavailable
from replaysvc.core.settings import TableSettings, parse_json
from replaysvc.core.shape import Shape
from replaysvc.engine.engine_table import EngineTable
from replaysvc.engine.read.backup import Backup
from replaysvc.engine.read.dealer import Dealer, Reading, can_deal
from replaysvc.engine.read.measure import measure
from replaysvc.engine.read.request import DrawRequest, Picked, Plan, Served, WindowRequest
from replaysvc.engine.read.transitions import TransitionReading, TransitionRequest
from replaysvc.engine.store import Engine
from replaysvc.engine.table.messages import describe, stream_state
from replaysvc.engine.table.stats import list_streams, table_stats
from replaysvc.engine.table.waiting import Caller
from replaysvc.engine.write import imports
from replaysvc.engine.write.calls import AppendCall, WriteCall
from replaysvc.engine.write.restore import Restore
from replaysvc.protocol import wire
from replaysvc.storage.filesystem import storage_error
from replaysvc.v1 import replay_pb2 as pb

Reply = tuple[Any, Sequence[Bytes]]

_REPLIES_KEPT = 256


@contextmanager
def _disk_errors(method: str) -> Iterator[None]:
    try:
        yield
    except ReplayError:
        raise
    except OSError as error:
        raise storage_error(error, f"finish the {method} call") from None


class Service:
    """The calls that have one request and one reply."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._replies: OrderedDict[bytes, Any] = OrderedDict()  # by request
        self._once_lock = threading.Lock()
        self._calls: dict[str, Callable[[Any], Any]] = {
            "CreateTable": self._create_table,
            "ConfigureTable": self._configure_table,
            "DeclareFields": self._declare_fields,
            "AddField": self._add_field,
            "Checkpoint": self._once(self._checkpoint),
            "ListCheckpoints": lambda request: pb.CheckpointNames(
                names=engine.table(request.table).state.files.checkpoints
            ),
            "RestoreCheckpoint": self._once(
                lambda request: describe(engine.restore_checkpoint(request.table, request.name).state)
            ),
            "DeleteCheckpoint": self._once(self._delete_checkpoint),
            "Fork": self._once(self._fork),
            "DescribeTable": lambda request: describe(engine.table(request.table).state),
            "DeleteTable": self._delete_table,
            "CheckWritable": self._check_writable,
            "ListTables": lambda _: pb.TableNames(names=engine.names()),
            "GetStats": lambda request: pb.Stats(
                json=json.dumps(table_stats(engine.table(request.table).state))
            ),
            "ListStreams": self._list_streams,
            "Count": self._count,
            "ListImports": self._list_imports,
            "PlanImport": self._plan_import,
        }

    def call(self, method: str, request: Any) -> Any:
        with _disk_errors(method):
            return self._calls[method](request)

    def _create_table(self, request: pb.CreateTableRequest) -> pb.TableInfo:
        settings = TableSettings.from_plain(parse_json(request.settings))
        fields = wire.specs_from_wire(request.fields) if request.fields else None
        limits.check_int("The number of shards", request.shards, 0, limits.SHARDS)
        table = self.engine.create_table(request.table, settings, fields, request.model_id)
        table.configure({}, request.shards, only_raise=True)
        return describe(table.state)

    def _configure_table(self, request: pb.ConfigureTableRequest) -> pb.TableInfo:
        table = self.engine.table(request.table)
        table.configure(parse_json(request.settings), request.shards)
        return describe(table.state)

    def _declare_fields(self, request: pb.DeclareFieldsRequest) -> pb.TableInfo:
        table = self.engine.table(request.table)
        table.declare_fields(wire.specs_from_wire(request.fields))
        return describe(table.state)

    def _add_field(self, request: pb.AddFieldRequest) -> pb.TableInfo:
        table = self.engine.table(request.table)
        ((name, spec),) = wire.specs_from_wire([request.field]).items()
        table.add_field(name, spec, request.field.default_value, dry_run=request.dry_run)
        return describe(table.state)

    def _once(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A client that has lost a reply asks again, and must get that reply and no second effect."""

        def answer(request: Any) -> Any:
            limits.check_int("The length of a request id", len(request.request_id), 0, 64)
            key = request.SerializeToString()
            with self._once_lock:
                reply = self._replies.get(key)
                reply = call(request) if reply is None else reply
                if request.request_id:
                    self._replies[key] = reply
                if len(self._replies) > _REPLIES_KEPT:
                    self._replies.popitem(last=False)
                return reply

        return answer

    def _checkpoint(self, request: pb.CheckpointRequest) -> pb.Empty:
        self.engine.table(request.table).checkpoints.make(request.name, self.engine.update_gate.gen_wlock())
        return pb.Empty()

    def _delete_checkpoint(self, request: pb.CheckpointRequest) -> pb.Empty:
        self.engine.table(request.table).checkpoints.delete(request.name)
        return pb.Empty()

    def _fork(self, request: pb.ForkRequest) -> pb.TableInfo:
        checkpoint = request.checkpoint if request.HasField("checkpoint") else None
        options = {"replace_unused": request.replace_unused, "dry_run": request.dry_run}
        return describe(self.engine.fork(request.table, request.name, checkpoint, **options).state)

    def _delete_table(self, request: pb.TableRequest) -> pb.Empty:
        limits.check_int("The number of shards", len(request.shard_ids), 0, limits.SHARDS)
        self.engine.delete_table(request.table, request.shard_ids)
        return pb.Empty()

    def _check_writable(self, request: pb.TableRequest) -> pb.Empty:
        self.engine.check_writable(request.table)
        return pb.Empty()

    def _list_streams(self, request: pb.TableRequest) -> pb.Streams:
        return pb.Streams(
            streams=[
                pb.StreamInfo(
                    id=stream.number,
                    worker=wire.worker_to_wire(stream.worker),
                    live=[pb.Span(start=start, stop=stop) for start, stop in live],
                    long_term=[pb.Span(start=start, stop=stop) for start, stop in long_term],
                    open=stream.connected,
                )
                for stream, live, long_term in list_streams(self.engine.table(request.table).state)
            ]
        )

    def _count(self, request: pb.CountRequest) -> pb.CountReply:
        return pb.CountReply(count=self.engine.table(request.table).count(_shape(request)))

    def _list_imports(self, request: pb.TableRequest) -> pb.Imports:
        state = self.engine.table(request.table).state
        with state.locks.mutex:
            streams = list(map(stream_state, state.contents.streams.listed(state.contents.index.order)))
        return pb.Imports(streams=streams, plans=imports.load_or_forget(state).values())

    def _plan_import(self, request: pb.PlanImportRequest) -> pb.Empty:
        state = self.engine.table(request.table).state
        state.resources.check_room(request.ByteSize())
        with self.engine.plans_lock:
            plans = imports.load_or_forget(state)
            imports.amend(plans, [request.plan])
            imports.write(state.directory, plans)
        return pb.Empty()


class Exchanges:
    """One streaming call: a series of requests, each with its reply."""

    def __init__(self, engine: Engine, method: str, caller: Caller) -> None:
        self._engine = engine
        self._method = method
        self._caller = caller
        self._writing: Any = None
        self._backup: Backup | None = None
        self._restore: Restore | None = None
        handlers: dict[str, Callable[[Any, Sequence[Bytes]], Reply]] = {
            "Append": partial(self._write, AppendCall),
            "Write": partial(self._write, WriteCall),
            "Sample": self._sample,
            "Read": self._read,
            "SampleTransitions": self._sample_transitions,
            "Measure": self._measure,
            "Update": self._update,
            "Backup": self._next_of_backup,
            "Restore": self._add_to_restore,
        }
        self._handler = handlers[method]

    def exchange(self, request: Any, payload: Sequence[Bytes]) -> Reply:
        with _disk_errors(self._method):
            return self._handler(request, payload)

    def close(self) -> None:
        if self._writing:
            self._writing.close()
        if copying := self._backup or self._restore:
            copying.close()

    def _write(self, kind: type[AppendCall | WriteCall], request: Any, payload: Sequence[Bytes]) -> Reply:
        self._writing = self._writing or kind(self._engine, self._caller, request)
        return self._writing.exchange(request, payload), ()

    def _sample(self, request: pb.SampleRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.draw.table)
        wanted = _window_request(request)
        reply, runs = _windows_reply(table, table.sampler.sample(wanted, self._caller))
        reply.prefetch = table.sampler.prefetch_allowance(wanted)
        return reply, runs

    def _read(self, request: pb.ReadRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.table)
        served = table.sampler.read(
            request.stream,
            request.start,
            request.stop,
            request.keys,
            self._caller,
            nested_keys=request.nested_keys,
            added_fields=request.added_fields,
        )
        return _windows_reply(table, served)

    def _sample_transitions(self, request: pb.TransitionsRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.draw.table)
        served = table.transitions.sample(_transition_request(request), self._caller)
        outcome = {name: array.tobytes() for name, array in served.outcome._asdict().items()}
        reply = pb.Transitions(**outcome, frames=served.frames.tobytes())
        _fill_rows(reply.rows, table, served.rows)
        return reply, [np.ascontiguousarray(array).reshape(-1).data for array in served.arrays]

    def _measure(self, request: pb.MeasureRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.draw.table)
        draw, shape = _draw_request(request.draw), _shape(request)
        return measure(table.state, table.picker, draw, shape, request, self._caller), ()

    def _update(self, request: pb.UpdateRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.table)
        if request.table_id not in (0, table.state.meta.id):
            raise Unavailable(f"This server's {table.state.label} is not the one that the update is for.")
        ids, priorities, *parts = payload if len(payload) >= 2 else (*payload, b"", b"")[:2]
        with self._engine.update_gate.gen_rlock():
            ticket = table.updates.apply(ids, priorities, request.keys, request.runs, parts)
        if request.sync:
            table.patching.flush()
            table.maintainer.try_pass(settle=True)
        reply = pb.UpdateReply(
            epoch=table.state.write_back.epoch, ticket=ticket, durable=table.updates.durable_ticket
        )
        if request.earlier_epoch != reply.epoch:
            reply.earlier_durable = table.state.write_back.flushed_tickets.get(request.earlier_epoch, 0)
        return reply, ()

    def _next_of_backup(self, request: pb.TableRequest, payload: Sequence[Bytes]) -> Reply:
        if self._backup is None:
            state = self._engine.table(request.table).state
            if state.meta.schema and state.meta.schema.defaults and wire.ADDED_FIELDS not in request.features:
                raise InvalidRequest(
                    f"The {state.label} has added fields, which this client cannot copy. Upgrade it."
                )
            self._backup = Backup(state, self._engine.update_gate.gen_wlock())
        return self._backup.next_message()

    def _add_to_restore(self, request: pb.CopyPart, payload: Sequence[Bytes]) -> Reply:
        self._restore = self._restore or Restore(self._engine, request)
        self._restore.add(request, payload)
        if request.last:
            self._restore = None
        return pb.Empty(), ()


def dealer_for(engine: Engine, request: pb.SampleRequest | pb.TransitionsRequest) -> Dealer | None:
    """For a learner in this process, whose request has just been served. None if it needs plain draws."""
    table, draw = engine.table(request.draw.table), _draw_request(request.draw)
    reading: Reading | None
    with table.state.locks.reading():
        if isinstance(request, pb.SampleRequest):
            reading = table.sampler.short_reading(_window_request(request))
        else:
            reading = TransitionReading(table.state, _transition_request(request))
        if reading is None or not can_deal(table.state, reading, draw):
            return None
        return Dealer(table.state, table.picker, reading, draw)


def _window_request(request: pb.SampleRequest) -> WindowRequest:
    return WindowRequest(
        _draw_request(request.draw),
        request.length,
        request.context,
        request.keys,
        request.context_keys,
        request.within_episode,
        request.request_id,
        request.nested_keys,
        request.added_fields,
    )


def _transition_request(request: pb.TransitionsRequest) -> TransitionRequest:
    return TransitionRequest(
        _draw_request(request.draw),
        request.n_step,
        request.gamma,
        request.frame_stack,
        request.obs_keys,
        request.action_keys,
        request.action_leads_to_row,
        request.without_replacement,
        request.each_reward,
    )


def _draw_request(draw: pb.Draw) -> DrawRequest:
    beta = draw.beta if draw.HasField("beta") else None
    plan = Plan(draw.plan.sources, draw.plan.shares, draw.plan.charge) if draw.HasField("plan") else None
    return DrawRequest(draw.batch_size, draw.evaluation, draw.seed, beta, draw.wait_seconds, plan)


def _shape(request: pb.CountRequest | pb.MeasureRequest) -> Shape:
    stack = limits.check_int("frame_stack", request.frame_stack, 0, limits.CHUNK_STEPS)
    return Shape.of_transitions(stack) if stack else Shape(request.length, request.within_episode)


def _fill_rows(rows: pb.Rows, table: EngineTable, picked: Picked) -> None:
    rows.table_id = table.state.meta.id
    rows.step_ids = picked.step_ids
    rows.probability = picked.probability.tobytes()
    rows.weight = picked.weight.tobytes()
    rows.online = picked.online.tobytes()
    rows.long_term = picked.long_term.tobytes()


def _windows_reply(table: EngineTable, served: Served) -> tuple[pb.Windows, list[Bytes]]:
    reply = pb.Windows()
    _fill_rows(reply.rows, table, served.rows)
    payload: list[Bytes] = []
    for column, steps, runs in served.columns:
        data, skips, takes = zip(*runs, strict=True) if runs else ((), (), ())
        reply.columns.add(column=column.index, steps=steps, skip=skips, take=takes)
        payload += data
    return reply, payload
