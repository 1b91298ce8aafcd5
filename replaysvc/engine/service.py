"""The proto's calls, carried out on an engine. Both transports end here, so they cannot differ."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaysvc.codec import Bytes
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, ReplayError, TableNotFound, Unavailable, quoted
from replaysvc.core.settings import TableSettings, parse_json
from replaysvc.core.shape import Shape
from replaysvc.engine.engine_table import EngineTable
from replaysvc.engine.read.backup import Backup
from replaysvc.engine.read.measure import measure
from replaysvc.engine.read.request import DrawRequest, Picked, Plan, Served, WindowRequest
from replaysvc.engine.read.transitions import TransitionRequest
from replaysvc.engine.store import Engine
from replaysvc.engine.table.messages import describe, stream_state
from replaysvc.engine.table.stats import list_streams, table_stats
from replaysvc.engine.table.waiting import Caller
from replaysvc.engine.write import imports
from replaysvc.engine.write.ingest import StreamWriter
from replaysvc.engine.write.restore import Restore
from replaysvc.protocol import wire
from replaysvc.storage.filesystem import storage_error
from replaysvc.v1 import replay_pb2 as pb

Reply = tuple[Any, Sequence[Bytes]]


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
        self._calls: dict[str, Callable[[Any], Any]] = {
            "CreateTable": self._create_table,
            "ConfigureTable": self._configure_table,
            "DeclareFields": self._declare_fields,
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
                    live=[pb.Span(start=start, stop=stop) for start, stop in stream.live],
                    long_term=[pb.Span(start=start, stop=stop) for start, stop in stream.long_term],
                    open=stream.open,
                )
                for stream in list_streams(self.engine.table(request.table).state)
            ]
        )

    def _count(self, request: pb.CountRequest) -> pb.CountReply:
        return pb.CountReply(count=self.engine.table(request.table).count(_shape(request)))

    def _list_imports(self, request: pb.TableRequest) -> pb.Imports:
        state = self.engine.table(request.table).state
        with state.locks.mutex:
            streams = list(map(stream_state, state.contents.streams.values()))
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
        self._writing: tuple[EngineTable, StreamWriter] | None = None
        self._backup: Backup | None = None
        self._restore: Restore | None = None
        handlers: dict[str, Callable[[Any, Sequence[Bytes]], Reply]] = {
            "Write": self._write,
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
            self._writing[1].disconnect()
        if copying := self._backup or self._restore:
            copying.close()

    def _write(self, request: pb.WriteRequest, payload: Sequence[Bytes]) -> Reply:
        reply = pb.WriteReply()
        if request.HasField("open") != (self._writing is None):
            raise InvalidRequest("A Write call's first request opens the stream, and no later one may.")
        if self._writing is None:
            self._writing = self._open(request.open)
            reply.info.CopyFrom(describe(self._writing[0].state))
            reply.missing = self._writing[1].missing
        table, writer = self._writing
        table.state.check_open()
        allowance = request.allowance if request.HasField("allowance") else None
        complete = not payload or writer.append(
            request.start, payload, request.block_starts, self._caller, allowance
        )
        if request.close and complete:
            writer.close_stream()
        if request.sync or request.settle or request.close:
            table.maintainer.sync()
        if (request.settle or request.close) and complete:
            table.maintainer.try_pass(settle=True)
        stream = writer.stream
        reply.stream, reply.accepted, reply.durable = stream.number, stream.next, writer.durable
        reply.window = writer.queue_limit
        return reply, ()

    def _open(self, opening: pb.OpenStream) -> tuple[EngineTable, StreamWriter]:
        table = self._engine.table(opening.table)
        if opening.table_id not in (0, table.state.meta.id):
            raise TableNotFound(
                f"The table {quoted(opening.table)} was deleted, and its name is now another's."
            )
        worker = wire.worker_from_wire(opening.worker)
        return table, table.open_writer(opening.token, worker, opening.position, opening.unlimited)

    def _sample(self, request: pb.SampleRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.draw.table)
        wanted = WindowRequest(
            _draw_request(request.draw),
            request.length,
            request.context,
            request.keys,
            request.context_keys,
            request.within_episode,
            request.request_id,
            request.nested_keys,
        )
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
        )
        return _windows_reply(table, served)

    def _sample_transitions(self, request: pb.TransitionsRequest, payload: Sequence[Bytes]) -> Reply:
        table = self._engine.table(request.draw.table)
        wanted = TransitionRequest(
            _draw_request(request.draw),
            request.n_step,
            request.gamma,
            request.frame_stack,
            request.obs_keys,
            request.action_keys,
            request.action_leads_to_row,
            request.without_replacement,
        )
        served = table.transitions.sample(wanted, self._caller)
        reply = pb.Transitions(
            reward=served.reward.tobytes(),
            discount=served.discount.tobytes(),
            terminated=served.terminated.tobytes(),
            truncated=served.truncated.tobytes(),
            frames=served.frames.tobytes(),
        )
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
            self._backup = Backup(state, self._engine.update_gate.gen_wlock())
        return self._backup.next_message()

    def _add_to_restore(self, request: pb.CopyPart, payload: Sequence[Bytes]) -> Reply:
        self._restore = self._restore or Restore(self._engine, request)
        self._restore.add(request, payload)
        if request.last:
            self._restore = None
        return pb.Empty(), ()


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
