"""The demo: a server process, two actor processes playing a game, and a learner in this one."""

import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from typing import Any

import numpy as np

import replaysvc
from replaysvc.core import limits
from replaysvc.core.errors import quoted, suggestion
from replaysvc.core.units import format_size
from replaysvc.server.access import is_loopback, split_address

__all__ = ["play_atari"]

_ACTORS = 2
_ACTION_REPEAT = 4
_BUILT_IN_GAME = "catch"


def _find_rom(game: str) -> str:
    try:
        from ale_py import roms
    except ImportError:
        raise replaysvc.ReplayError(
            'Atari needs ale-py: pip install ".[atari]" in a clone of replaysvc.'
        ) from None
    if game not in roms.get_all_rom_ids():
        raise replaysvc.InvalidRequest(
            f"There is no game {quoted(game)}. {suggestion(game, roms.get_all_rom_ids())}"
        )
    return str(roms.get_rom_path(game))


def play_atari(game: str, seed: int) -> Iterator[dict[str, Any]]:
    """Play an Atari game at random, for examples and trials.

    Args:
        game: The name of one of ale-py's games, such as "pong".
        seed: For the emulator and the actions.

    Returns:
        Endless steps for `Writer.add`, with a 64 x 64 `image`, `action`, `reward` and the episode flags.

    Raises:
        ReplayError: ale-py is not installed, or has no such game.
    """
    rom = _find_rom(game)
    from ale_py import ALEInterface, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setInt("random_seed", seed)
    ale.loadROM(rom)
    rng, actions = np.random.default_rng(seed), ale.getMinimalActionSet()
    rows, columns = (np.linspace(0, size - 1, 64).astype(int) for size in ale.getScreenDims())
    reward, is_first = 0.0, True
    while True:
        action, is_last = int(rng.integers(len(actions))), ale.game_over()
        yield {
            "image": ale.getScreenRGB()[rows][:, columns],
            "action": np.int32(action),
            "reward": reward,
            "is_first": is_first,
            "is_last": is_last,
            "is_terminal": ale.game_over(with_truncation=False),
        }
        if is_last:
            ale.reset_game()
        reward = 0.0 if is_last else float(sum(ale.act(actions[action]) for _ in range(_ACTION_REPEAT)))
        is_first = is_last


def _play_catch(seed: int) -> Iterator[dict[str, Any]]:
    """Endless steps of a paddle that moves at random under a falling ball, on a board of 16 x 16."""
    rng = np.random.default_rng(seed)
    while True:
        ball, paddle = int(rng.integers(16)), 8
        for row in range(16):
            image = np.zeros((64, 64, 3), np.uint8)
            image[60:, 4 * paddle : 4 * paddle + 4] = 80, 160, 255
            image[4 * row : 4 * row + 4, 4 * ball : 4 * ball + 4] = 255, 220, 0
            action, is_last = int(rng.integers(3)), row == 15
            yield {
                "image": image,
                "action": np.int32(action),
                "reward": float(is_last and ball == paddle),
                "is_first": row == 0,
                "is_last": is_last,
                "is_terminal": is_last,
            }
            paddle = min(max(paddle + action - 1, 0), 15)
            time.sleep(0.0005)  # about an emulator's pace, which leaves the learner some of the CPU


def _choose_game(game: str | None) -> str:
    if game is None and importlib.util.find_spec("ale_py") is None:
        # ale-py gets its builds for a new Python some months after the libraries that we need.
        print('Playing the built-in game. Atari needs ale-py: pip install ".[atari]" in a clone.')
        return _BUILT_IN_GAME
    game = "ms_pacman" if game is None else game
    if game != _BUILT_IN_GAME:
        _find_rom(game)
    return game


def _temporary_directory() -> "tempfile.TemporaryDirectory[str]":
    try:
        return tempfile.TemporaryDirectory(prefix="replaysvc-demo-")
    except OSError as error:
        # Where no candidate is usable, Python's message lists them and the error has no file name.
        place = f" in {os.path.dirname(error.filename)}" if error.filename else ""
        raise replaysvc.StorageError(
            f"The demo cannot make a temporary directory{place}: {error.strerror}. "
            "Set TMPDIR to a directory that you can write."
        ) from None


def _act(table: replaysvc.Table, game: str, worker: int, stop: Event) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the demo stops its actors itself
    parent = os.getppid()
    with table.writer(worker, timeout=10) as writer:
        for step in _play_catch(worker) if game == _BUILT_IN_GAME else play_atari(game, seed=worker):
            if stop.is_set() or os.getppid() != parent:
                break
            writer.add(step)


@contextlib.contextmanager
def _server(directory: str, http: str) -> Iterator[tuple[str, str]]:
    """Its address, and that of its web page."""
    command = [sys.executable, "-m", "replaysvc", "serve", "--data", directory]
    command += ["--listen", "127.0.0.1:0", "--http", http]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("REPLAYSVC_")}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as server:
        try:
            lines = []
            for line in server.stderr or ():
                lines.append(line.strip())
                if match := re.search(r"web page at (\S+) .* listening on (\S+),", " ".join(lines)):
                    yield match[2], match[1]
                    return
            raise replaysvc.ReplayError(f"The demo's server did not start: {' '.join(lines[-3:])}")
        finally:
            server.terminate()


@contextlib.contextmanager
def _actors(table: replaysvc.Table, game: str) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    stop = context.Event()
    actors = [context.Process(target=_act, args=(table, game, worker, stop)) for worker in range(_ACTORS)]
    try:
        for actor in actors:
            actor.start()
        yield
    finally:
        stop.set()
        for actor in actors:
            if actor.pid is not None:
                actor.join(15)
                actor.kill()


def run_demo(game: str | None, seconds: float, http: str) -> None:
    limits.check_float("--seconds", seconds, 0.1, 86_400)
    if not is_loopback(split_address("--http", http)[0]):
        raise replaysvc.SettingsError("The demo has no token, so --http must be a loopback address.")
    game = _choose_game(game)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up then too
    with (
        _temporary_directory() as directory,
        _server(directory, http) as (address, page),
        replaysvc.connect(address) as store,
    ):
        print(f"Server on {address}. {_ACTORS} actors play {game}, and a learner pulls 16 x 65 batches.")
        print(f"Watch at {page} for the next {seconds:g} s; --seconds sets how long.", flush=True)
        table = store.create_table("demo", capacity=1_000_000, online=True)
        with _actors(table, game), table.batches(16, 64, context=1, timeout=30) as batches:
            shape = next(batches)["image"].shape
            steps_per_second, batches_per_second = _learn(table, batches, seconds)
        stats = table.stats()
    print(f"\nActors:       {steps_per_second:,.0f} steps/s, as fast as they play")
    print(f"Learner:      {batches_per_second:,.0f} batches/s of shape {shape}")
    print(
        f"Compression:  {stats['raw_bytes'] / stats['disk_bytes']:.0f}x, "
        f"{format_size(stats['raw_bytes'])} of steps in {format_size(stats['disk_bytes'])} on disk"
    )
    print("The server is stopped and its data is deleted.")


def _learn(table: replaysvc.Table, batches: Iterator[replaysvc.Batch], seconds: float) -> tuple[float, float]:
    began, inserted, reported = time.monotonic(), table.stats()["inserted"], 0
    for count in itertools.count(1):
        next(batches)
        elapsed = time.monotonic() - began
        if int(elapsed) > reported or elapsed >= seconds:
            reported, stats = int(elapsed), table.stats()
            rates = (stats["inserted"] - inserted) / elapsed, count / elapsed
            line = f"{elapsed:3.0f} s  {stats['steps']:>8,} steps  "
            line += f"{rates[0]:>6,.0f} steps/s  {rates[1]:>5,.0f} batches/s"
            print(line, end="\r" if sys.stdout.isatty() else "\n", flush=True)
            if elapsed >= seconds:
                break
    return rates
