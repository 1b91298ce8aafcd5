"""The config file: tables declared in TOML."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from replaysvc import limits
from replaysvc.engine.store import Engine
from replaysvc.errors import ReplayError, SettingsError, quoted, suggestion
from replaysvc.schema import Spec, check_specs
from replaysvc.settings import TableSettings


class DeclaredTable(NamedTuple):
    settings: TableSettings
    fields: dict[str, Spec] | None


def load_config(path: str) -> dict[str, DeclaredTable]:
    try:
        document = tomllib.loads(_decode(Path(path).read_bytes()))
    except OSError as error:
        raise SettingsError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f'{path} is not valid TOML: {error}. Text, such as "256MiB", needs quotes.'
        ) from None
    for key in document.keys() - {"tables"}:
        raise SettingsError(f"{path}: unknown key {quoted(key)}. {suggestion(key, ['tables'])}")
    tables = document.get("tables", {})
    if not isinstance(tables, dict):
        raise SettingsError(f"{path}: declare each table as [tables.NAME].")
    declared = {}
    for name, plain in tables.items():
        try:
            declared[limits.check_name("table name", name)] = _declared(plain)
        except ReplayError as error:
            raise SettingsError(f"{path}, table {quoted(name)}: {error}") from None
    return declared


def _decode(data: bytes) -> str:
    """Read text as editors save it: with a byte order mark, in UTF-16, or with any line ends."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        text = data.decode("utf-8-sig")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _declared(plain: Any) -> DeclaredTable:
    if not isinstance(plain, dict):
        raise SettingsError("Declare it as a section, [tables.NAME], with its settings below.")
    fields = plain.pop("fields", None)
    return DeclaredTable(TableSettings.from_plain(plain), None if fields is None else check_specs(fields))


def apply_config(engine: Engine, tables: Mapping[str, DeclaredTable]) -> None:
    """Create the declared tables, or change them to match. Other tables are left alone."""
    for name, (settings, fields) in tables.items():
        if name in engine.names():
            table = engine.table(name)
            # Checked first, since a smaller capacity cannot be undone.
            schema = table.state.meta.schema
            if fields and schema and (difference := schema.difference(fields)):
                raise SettingsError(f"The fields of table {quoted(name)} cannot change: {difference}.")
            table.configure(settings.to_plain())
        engine.create_table(name, settings, fields)
