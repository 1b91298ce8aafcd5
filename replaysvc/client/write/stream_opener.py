"""The Write call of one stream: opened at first, and again after each lost connection."""

import os
from collections.abc import Callable

from replaysvc.client.description import Description
from replaysvc.client.transport.base import Call, Transport
from replaysvc.client.write.packer import Packer
from replaysvc.client.write.sender import logger
from replaysvc.core import stream_keys
from replaysvc.core.errors import ReplayError, SchemaError, TableNotFound, Unavailable, quoted
from replaysvc.core.schema import Schema
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb


class StreamOpener:
    """Finds a stream's table, even on a server that came back empty or with an older directory.

    Only its writer's sending thread uses it.
    """

    def __init__(self, transport: Transport, table: str, worker: int | str, key: bytes | None) -> None:
        """A `key` makes it an import's stream, which resumes by that key and ignores the rate limit."""
        self._transport = transport
        self._label = f"worker {quoted(worker)}"
        self._imports = key is not None
        self._opening = pb.OpenStream(
            table=table,
            token=key or os.urandom(stream_keys.SIZE),
            worker=wire.worker_to_wire(worker),
            unlimited=self._imports,
        )
        self.table: Description | None = None  # the one that the stream is in now
        self._origin = 0  # the position at which the stream entered that table
        self._loss_reported = False

    def open(self, start: Callable[[], Call], durable: int, *, lost_server: bool) -> pb.WriteReply:
        """Open the stream on a call from `start`. The writer can resend every step from `durable` on."""
        # Opening beyond the stream's end leaves a gap, which a repeated import would take for done.
        self._opening.position = 0 if self._imports else durable
        known_id = self._opening.table_id
        try:
            reply: pb.WriteReply = start().exchange(pb.WriteRequest(open=self._opening))[0]
        except TableNotFound:
            # A server that was never away has not lost the table: someone deleted it.
            if not (known_id and lost_server) or self._imports:
                raise
            reply = self._open_in_new_table(start, durable)
        if self._imports and reply.accepted < durable:
            raise ReplayError("The table lost steps while they were being imported. Run the import again.")
        self._report_loss(min(reply.missing, durable - self._origin))
        if reply.info.table_id != known_id:
            self._origin = durable
        self._opening.table_id, self.table = reply.info.table_id, Description(reply.info)
        self._loss_reported = False
        return reply

    def _open_in_new_table(self, start: Callable[[], Call], durable: int) -> pb.WriteReply:
        self._report_loss(durable - self._origin)
        request = pb.WriteRequest(open=self._opening)
        request.open.table_id = 0
        try:
            reply: pb.WriteReply = start().exchange(request)[0]
        except TableNotFound:
            raise Unavailable(
                f"{self._transport.name} has come back without the table {quoted(self._opening.table)}. "
                "Create it again, or start the server on its old directory."
            ) from None
        return reply

    def _report_loss(self, steps: int) -> None:
        if steps and not self._loss_reported:
            self._loss_reported = True
            logger.warning(
                "%d flushed steps of %s are gone from table %s: %s came back empty, older or damaged, or "
                "evicted them while the writer was away. The writer keeps its newer steps, and carries on.",
                *(steps, self._label, quoted(self._opening.table), self._transport.name),
            )

    def repacker(self, schema: Schema) -> Packer | None:
        """What turns the writer's blocks into those of the present table, or None if they are alike."""
        assert self.table is not None
        if not self.table.has_fields:
            fields = wire.specs_to_wire(schema.specs)
            request = pb.DeclareFieldsRequest(table=self.table.name, fields=fields)
            self.table = Description(self._transport.ask("DeclareFields", request, 0))
        stored = self.table.schema
        if stored.columns == schema.columns:
            return None
        if difference := stored.difference(schema.specs):
            raise SchemaError(
                f"The table {quoted(self.table.name)} was made anew with other fields than {self._label} "
                f"writes: its {difference}. The writer keeps its steps until the table has its fields."
            )
        return Packer(stored, self.table.settings.mutable_columns(stored))
