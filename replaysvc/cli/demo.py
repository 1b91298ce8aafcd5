"""Run a server, two Atari actors and a learner for a few seconds."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=15, help="how long to run; default 15")
    parser.add_argument("--game", default="ms_pacman", help="an ale-py game; default ms_pacman")
    parser.add_argument(
        "--http",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="for the web page; default a free local port",
    )


def run(arguments: argparse.Namespace) -> int:
    from replaysvc.demo import run_demo

    run_demo(arguments.game, arguments.seconds, arguments.http)
    return 0
