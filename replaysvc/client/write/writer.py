"""Writes one stream of steps."""

import weakref
from collections.abc import Mapping
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from typing_extensions import Self

from replaysvc.client import lifetime, values
from replaysvc.client.description import Description, warn_of_unused_mutable
from replaysvc.client.transport.base import Transport
from replaysvc.client.write.stream_sender import StreamSender
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, quoted
from replaysvc.core.interrupts import shielded
from replaysvc.core.schema import Schema, Spec
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb


def check_worker(worker: Any) -> int | str:
    if isinstance(worker, str):
        return limits.check_name("worker id", worker)
    if isinstance(worker, bool) or not hasattr(worker, "__index__"):
        raise InvalidRequest(f"A worker id must be an int or a str, not {quoted(worker)}.")
    return limits.check_int("A worker id", worker, -(2**63), 2**63 - 1)


class Writer:
    """Writes one stream. Get it from `Table.writer`, and close it or use it in a `with` block.

    Steps are batched and sent in the background, and sent again after a lost connection. A call that raises
    an error has taken none of its steps, and leaves the writer usable. It belongs to one process.

    Attributes:
        worker: The label that it was opened with.
    """

    def __init__(
        self,
        transport: Transport,
        table: str,
        worker: int | str,
        timeout: float | None,
        *,
        key: bytes | None = None,
    ) -> None:
        self.worker = worker
        self._transport = transport
        self._timeout = limits.check_timeout(timeout)
        self._schema: Schema | None = None
        self._closed = False
        self._sender = StreamSender(transport, table, worker, key=key)
        self._sender.open(transport.timeout)
        lifetime.track(transport, self._sender)
        weakref.finalize(self, self._sender.abandon).atexit = False

    @property
    def stream(self) -> int:
        """The id of its stream, as in `Table.streams` and `Table.read`."""
        return self._sender.stream

    @property
    def position(self) -> int:
        """How many steps it has taken."""
        return self._sender.outbox.position

    def add(self, step: Mapping[str, Any]) -> None:
        """Copy one step to the end of the stream. It waits while the writer is too far ahead.

        Args:
            step: A number, array or tensor for each field. Nested mappings become names joined by "/". A
                table's first step fixes its fields.

        Raises:
            SchemaError: A field is missing or extra, or its value does not fit.
            WriteTimeout: There was no room within the writer's timeout.
            StorageError: The disk is full or failing.
            Closed: The writer or its store is closed.
        """
        if self._schema is None:
            self._learn_fields(values.flatten(step), ())
        self._sender.add(step, self._timeout)

    def extend(self, steps: Mapping[str, Any]) -> None:
        """Copy several steps: all of them, or none.

        Args:
            steps: The same mapping as for `add`, with a leading time axis on every value.

        Raises:
            SchemaError: A field is missing or extra, or its values do not fit.
            WriteTimeout: There was no room within the writer's timeout.
            StorageError: The disk is full or failing.
            Closed: The writer or its store is closed.
        """
        self._sender.check_usable()
        flat = values.flatten(steps)
        if count := values.count_steps(flat):
            schema = self._schema or self._learn_fields(flat, (count,))
            self._sender.extend(_converted(flat, schema, (count,)), count, self._timeout)

    def _learn_fields(self, flat: Mapping[str, Any], leading: tuple[int, ...]) -> Schema:
        self._sender.check_usable()
        if (description := self._sender.description) and description.has_fields:
            return self._use_fields(description.schema.specs)
        specs = values.infer_specs(flat, leading_axes=len(leading))
        _converted(flat, Schema.lay_out(specs, lambda _: False), leading)  # a bad step must fix no fields
        return self._use_fields(specs)

    def _use_fields(self, specs: Mapping[str, Spec]) -> Schema:
        """Give the table these fields unless it has some, and return those that it has."""
        description = self._sender.description
        assert description is not None
        if not description.has_fields:
            warn_of_unused_mutable(description.settings, specs)
            request = pb.DeclareFieldsRequest(table=description.name, fields=wire.specs_to_wire(specs))
            ask = partial(self._transport.ask, "DeclareFields", request, self._timeout)
            description = Description(shielded(ask))
        self._schema = self._sender.use_fields(description)
        return self._schema

    def flush(self, timeout: float | None = None) -> None:
        """Return once every step so far can be sampled and is on stable storage.

        Args:
            timeout: The seconds to wait. None is the writer's own timeout.

        Raises:
            WriteTimeout: The timeout passed. The writer stays open, and keeps sending its steps.
            StorageError: The disk is full or failing. The same holds.
        """
        self._sender.flush(self._timeout if timeout is None else limits.check_timeout(timeout))

    def _wait_until_visible(self, timeout: float | None = None) -> None:
        """Return once every step so far can be sampled. Unlike `flush`, it costs no fsync."""
        self._sender.check_usable()
        if self._sender.unaccepted:
            self._sender.wait_until_accepted(self._timeout if timeout is None else timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, and end the stream. Closing it again does nothing.

        Args:
            timeout: The seconds to wait. None is the writer's own timeout.

        Raises:
            WriteTimeout: The timeout passed. The writer stays open, and keeps sending its steps.
            StorageError: The disk is full or failing. The same holds.
        """
        if self._closed or not self._sender.owner.is_this_process:
            return
        if timeout is None and lifetime.after_interrupt():  # as in a `finally` that Ctrl-C has reached
            lifetime.finish_or_warn([self._sender], self._timeout)
        else:
            self._sender.finish(self._timeout if timeout is None else limits.check_timeout(timeout))
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            # Neither hang nor hide the exception that is on its way out.
            lifetime.finish_or_warn([self._sender], self._timeout)

    def __reduce__(self) -> NoReturn:
        raise InvalidRequest("A writer cannot be pickled. Pass its table, and open a writer in each process.")


def _converted(flat: Mapping[str, Any], schema: Schema, leading: tuple[int, ...]) -> dict[str, Any]:
    values.check_keys(flat, schema)
    return {name: values.convert(field, flat[name], leading) for name, field in schema.fields.items()}
