"""What a client knows of a table."""

from collections.abc import Collection

from replaysvc.core.errors import SchemaError, quoted, warn
from replaysvc.core.schema import Schema
from replaysvc.core.settings import TableSettings
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb


class Description:
    """Its fields hold for as long as the id does. Its settings may have changed since."""

    def __init__(self, info: pb.TableInfo) -> None:
        self.name = info.table
        self.id = info.table_id
        self.settings = wire.settings_from_wire(info)
        self.has_fields = bool(info.fields)
        self._schema = wire.schema_from_wire(info) if info.fields else None

    @property
    def schema(self) -> Schema:
        if self._schema is None:
            raise SchemaError(f"The table {quoted(self.name)} has no fields yet: nothing was written to it.")
        return self._schema


class SameFields:
    """Holds a series of batches to the fields of its first, should its table be made anew."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._schema: Schema | None = None

    def check(self, schema: Schema) -> Schema:
        if schema is not self._schema:
            if self._schema is not None and (difference := schema.difference(self._schema.specs)):
                raise SchemaError(
                    f"The table {quoted(self._table)} was made anew with other fields than these batches "
                    f"had: its {difference}. Call batches() again to read the new table."
                )
            self._schema = schema
        return schema


def warn_of_unused_mutable(settings: TableSettings, names: Collection[str]) -> None:
    if problem := settings.unused_mutable(names):
        warn(problem)
