"""Add a backup, DreamerV3's chunks, a folder of episodes or a Minari dataset to a table."""

import argparse
import sys

from replaysvc.cli.flags import add_client_flags
from replaysvc.cli.transfers import PLACE, conclude, reach_with_flags
from replaysvc.core.errors import quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the directory to read; it is never changed")
    parser.add_argument("--to", required=True, metavar="TARGET", help=PLACE)
    parser.add_argument("--table", required=True, metavar="NAME", help="it is created if it does not exist")
    parser.add_argument("--format", help="native, dreamer, episodes or minari; detected by default")
    parser.add_argument("--capacity", type=float, metavar="STEPS", help="of a table that is created")
    parser.add_argument("--source-table", metavar="NAME", help="which of a backup's tables to read")
    add_client_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from replaysvc.transfer import import_data

    with reach_with_flags(arguments.to, arguments) as target:
        report = import_data(
            arguments.source,
            target,
            arguments.table,
            format=arguments.format,
            capacity=arguments.capacity,
            source_table=arguments.source_table,
            progress=sys.stderr.isatty(),
        )
    return conclude(
        f"Imported {report.steps:,} steps ({report.format}) into {quoted(arguments.table)}.", report
    )
