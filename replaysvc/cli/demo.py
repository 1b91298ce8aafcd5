"""Run a server, two Atari actors and a learner for a few seconds."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=15, help="how long to run; default 15")
    parser.add_argument("--game", default="ms_pacman", help="an ale-py game; default ms_pacman")


def run(arguments: argparse.Namespace) -> int:
    from replaysvc.demo import run_demo

    run_demo(arguments.game, arguments.seconds)
    return 0
