"""What a client knows of a table."""

from collections.abc import Collection

from replaysvc.core.errors import InvalidRequest, SchemaError, quoted, suggestion, warn
from replaysvc.core.schema import Schema
from replaysvc.core.settings import TableSettings
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb


class Description:
    """Its fields hold for as long as the id does. More may have been added since, or the settings changed."""

    def __init__(self, info: pb.TableInfo) -> None:
        self.info = info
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
    """Sees that a series of batches keeps the fields of its first, should its table be made anew."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._first: Schema | None = None
        self._latest: Schema | None = None

    def check(self, schema: Schema) -> Schema:
        if schema is not self._latest:
            self._first = self._first or schema
            if difference := schema.difference(self._first.specs):
                raise SchemaError(
                    f"The table {quoted(self._table)} was made anew with other fields than these batches "
                    f"had: its {difference}. Call batches() again to read the new table."
                )
            self._latest = schema
        return schema


def no_checkpoint(table: str, name: str, known: Collection[str]) -> InvalidRequest:
    return InvalidRequest(
        f"The table {quoted(table)} has no checkpoint {quoted(name)}. {suggestion(name, known)}"
    )


def warn_of_unused_mutable(settings: TableSettings, names: Collection[str]) -> None:
    if problem := settings.unused_mutable(names):
        warn(problem)
