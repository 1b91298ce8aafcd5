"""A table's name, settings and fields. They are in `meta` and in the log, so either repairs the other."""

import dataclasses
import json
from dataclasses import dataclass
from typing import NamedTuple

from replaysvc.core.errors import ReplayError
from replaysvc.core.schema import Schema
from replaysvc.core.settings import TableSettings
from replaysvc.storage import small_file
from replaysvc.storage.directory import Directory
from replaysvc.storage.format import Damage

NAME = small_file.META


class Barred(NamedTuple):
    stream: int
    tag: int
    start: int
    stop: int


@dataclass(frozen=True)
class TableMeta:
    id: int
    name: str
    settings: TableSettings
    schema: Schema | None = None
    revision: int = 0  # tells which of the two copies is newer
    # Ranges that had been evicted when the reservoir was set up. Their chunks may still be on disk,
    # where a restart would take them for candidates.
    barred: tuple[Barred, ...] = ()

    def revised(self, settings: TableSettings, schema: Schema | None) -> "TableMeta":
        return dataclasses.replace(self, settings=settings, schema=schema, revision=self.revision + 1)

    def to_bytes(self) -> bytes:
        fields = self.schema.to_layout() if self.schema else None
        plain = {"id": self.id, "name": self.name, "revision": self.revision, "fields": fields}
        barred = {"barred": self.barred} if self.barred else {}
        return json.dumps(plain | {"settings": self.settings.to_plain()} | barred).encode()

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> "TableMeta":
        try:
            plain = json.loads(data)
            schema = Schema(plain["fields"]) if plain["fields"] else None
            settings = TableSettings.from_plain(plain["settings"])
            barred = tuple(Barred(*map(int, row)) for row in plain.get("barred", ()))
            return cls(int(plain["id"]), str(plain["name"]), settings, schema, int(plain["revision"]), barred)
        except (ValueError, KeyError, TypeError, ReplayError) as error:
            raise Damage(source, f"has malformed settings ({error})") from None


def write(directory: Directory, meta: TableMeta) -> None:
    small_file.write(directory, NAME, meta.to_bytes())


def load(directory: Directory) -> TableMeta:
    return TableMeta.from_bytes(small_file.read(directory, NAME), NAME)
