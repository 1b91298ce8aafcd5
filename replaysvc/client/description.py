"""What a client knows of a table."""

import json

from replaysvc import wire
from replaysvc.errors import SchemaError, quoted
from replaysvc.schema import Schema
from replaysvc.settings import TableSettings
from replaysvc.v1 import replay_pb2 as pb


class Description:
    """Its fields hold for as long as the id does. Its settings may have changed since."""

    def __init__(self, info: pb.TableInfo) -> None:
        self.name = info.table
        self.id = info.table_id
        self.settings = TableSettings.from_plain(json.loads(info.settings))
        self.has_fields = bool(info.fields)
        self._schema = wire.schema_from_wire(info.fields) if info.fields else None

    @property
    def schema(self) -> Schema:
        if self._schema is None:
            raise SchemaError(f"The table {quoted(self.name)} has no fields yet: nothing was written to it.")
        return self._schema
