"""Write a table as a backup, as DreamerV3's chunks or as a Minari dataset."""

import argparse
import sys

from replaysvc.cli.flags import add_client_flags, require_posix
from replaysvc.cli.transfers import PLACE, conclude, reach_with_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=PLACE)
    parser.add_argument("--table", required=True, metavar="NAME", help="the table to write")
    parser.add_argument("--to", required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--format", default="native", help="native (the default), dreamer or minari")
    add_client_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    require_posix("An export")  # every format goes through a data directory

    from replaysvc.transfer import export_data

    with reach_with_flags(arguments.source, arguments) as source:
        report = export_data(
            source, arguments.to, arguments.table, format=arguments.format, progress=sys.stderr.isatty()
        )
    return conclude(f"Exported {report.steps:,} steps ({report.format}) to {arguments.to}.", report)
