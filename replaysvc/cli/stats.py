"""Print the tables of a running server."""

import argparse
import contextlib
import json
from typing import Any

from replaysvc.cli.flags import add_client_flags, connect_with_flags
from replaysvc.core.errors import TableNotFound
from replaysvc.core.units import format_size

_COUNTS = ("steps", "capacity", "streams", "writers", "chunks", "inserted", "sampled")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="the server's HOST:PORT")
    parser.add_argument(
        "--json", action="store_true", help="print every figure, as one JSON object by table name"
    )
    add_client_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    tables = {}
    with connect_with_flags(arguments.address, arguments) as store:
        for name in store.tables():
            with contextlib.suppress(TableNotFound):  # deleted meanwhile
                tables[name] = store.table(name).stats()
    print(json.dumps(tables, indent=2) if arguments.json else _as_text(tables))
    return 0


def _as_text(tables: dict[str, dict[str, Any]]) -> str:
    if not tables:
        return "The server has no tables."
    rows = [["table", *_COUNTS, "disk", "compression"]]
    notes = []
    for name, stats in tables.items():
        shown = name if name.isprintable() else repr(name)
        ratio = f"{stats['raw_bytes'] / stats['stored_bytes']:.1f}x" if stats["stored_bytes"] else "-"
        rows.append([shown, *(f"{stats[key]:,}" for key in _COUNTS), format_size(stats["disk_bytes"]), ratio])
        notes += [f"{shown}: {waiter['who']} is waiting: {waiter['why']}" for waiter in stats["waiting"]]
        if stats["damaged_files"]:
            notes.append(f"{shown}: {stats['damaged_files']} damaged files were set aside")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            [
                row[0].ljust(widths[0]),
                *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)),
            ]
        )
        for row in rows
    ]
    return "\n".join(lines + notes)
