"""Records random play: `python -m benchmarks.record GAME FILE`. Runs in the `tools` environment."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

# frame, action, reward, is_first, is_last, is_terminal
Row = tuple[np.ndarray, int, float, bool, bool, bool]


def atari(rng: np.random.Generator, grey: bool = False) -> Iterator[Row]:
    """Ms. Pac-Man as DreamerV3 sees it: four repeats, the maximum of the last two screens, bilinear.

    With `grey` it is as DQN sees it: 84 x 84, averaged by area.
    """
    from ale_py import ALEInterface, LoggerMode, roms
    from PIL import Image

    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setInt("random_seed", 0)
    ale.loadROM(roms.get_rom_path("ms_pacman"))
    actions = ale.getMinimalActionSet()
    first = True
    while True:
        action, reward, screens = int(rng.integers(len(actions))), 0.0, []
        for _ in range(4):
            reward += ale.act(actions[action])
            screens.append(ale.getScreenGrayscale() if grey else ale.getScreenRGB())
        scaling = ((84, 84), Image.Resampling.BOX) if grey else ((64, 64), Image.Resampling.BILINEAR)
        frame = Image.fromarray(np.maximum(*screens[-2:])).resize(*scaling)
        done = ale.game_over()
        yield np.asarray(frame), action, reward, first, done, done
        if first := done:
            ale.reset_game()


def crafter(rng: np.random.Generator) -> Iterator[Row]:
    from crafter import Env

    env = Env(size=(64, 64), seed=0)
    while True:
        yield env.reset(), 0, 0.0, True, False, False
        done = False
        while not done:
            action = int(rng.integers(env.action_space.n))
            frame, reward, done, info = env.step(action)
            yield frame, action, reward, False, done, info["discount"] == 0


def main(game: str, path: Path) -> None:
    play, count = {
        "atari": (atari, 8192),
        "grey": (lambda rng: atari(rng, True), 8192),
        "crafter": (crafter, 4096),
    }[game]
    columns = zip(*islice(play(np.random.default_rng(0)), count), strict=True)
    names = ("obs", "action", "reward", "is_first", "is_last", "is_terminal")
    dtypes = (np.uint8, np.int32, np.float32, bool, bool, bool)
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, **{n: np.array(c, d) for n, c, d in zip(names, columns, dtypes, strict=True)})
    partial.rename(path)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
