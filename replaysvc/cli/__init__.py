"""The `replaysvc` command. Each command's module has `add_arguments` and `run`, and imports its work late."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from replaysvc import __version__
from replaysvc.cli import demo, export, import_, serve, stats, verify
from replaysvc.core.errors import ReplayError

_COMMANDS = {
    "serve": serve,
    "stats": stats,
    "verify": verify,
    "import": import_,
    "export": export,
    "demo": demo,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="replaysvc", description="An experience replay service for reinforcement learning.")
    parser.add_argument("--version", action="version", version=f"replaysvc {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except ReplayError as error:
        print(f"replaysvc {arguments.command}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
