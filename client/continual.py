"""Plays four Atari games in turn, and plots each game's share of the batches that a learner draws.

The same steps go to two tables that hold equally many: a FIFO alone, and a FIFO of half the size
beside a reservoir. Play is random, and nothing is trained.
"""

import argparse
import itertools
import tempfile

import matplotlib.figure
import matplotlib.ticker
import numpy as np

import replaysvc
from replaysvc.demo import play_atari

GAMES = {
    "ms_pacman": "Ms. Pac-Man",
    "boxing": "Boxing",
    "crazy_climber": "Crazy Climber",
    "frostbite": "Frostbite",
}
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
POINTS_PER_GAME = 8
BATCHES_PER_POINT = 10
SPLICES_PER_GAME = 128


def create_tables(store, steps, seed):
    """Each holds as many steps as one game gives."""
    reservoir = replaysvc.Reservoir(steps // 2, splice=steps // SPLICES_PER_GAME, seed=seed)
    return {
        "FIFO alone": store.create_table("fifo", steps),
        "FIFO and reservoir": store.create_table("augmented", steps // 2, reservoir=reservoir),
    }


def sampled_shares(table, length, rng):
    seeds = rng.integers(2**63, size=BATCHES_PER_POINT)
    games = np.concatenate([table.sample(128, length, keys=["game"], seed=seed)["game"] for seed in seeds])
    return np.bincount(games.ravel(), minlength=len(GAMES)) / games.size


def measure(tables, steps, seed):
    """For each table, the games' shares at each point in time."""
    rng, shares = np.random.default_rng(seed), {title: [] for title in tables}
    length = min(32, steps // SPLICES_PER_GAME)  # a long-term window lies inside one splice
    for number, game in enumerate(GAMES):
        play, writers = play_atari(game, seed), [table.writer(game) for table in tables.values()]
        for _ in range(POINTS_PER_GAME):
            for step in itertools.islice(play, steps // POINTS_PER_GAME):
                for writer in writers:
                    writer.add(step | {"game": np.uint8(number)})
            for writer, (title, table) in zip(writers, tables.items(), strict=True):
                writer.flush()
                shares[title].append(sampled_shares(table, length, rng))
        for writer in writers:
            writer.close()
        for title, series in shares.items():
            print(
                f"After {GAMES[game]:<14} {title:<19}", *(f"{share:5.0%}" for share in series[-1]), flush=True
            )
    return shares


def plot(shares, steps, path):
    figure = matplotlib.figure.Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(shares), sharey=True)
    for axes, (title, series) in zip(panels, shares.items(), strict=True):
        written = np.arange(len(series) + 1) * (steps // POINTS_PER_GAME)
        areas = axes.stackplot(written, np.transpose([series[0], *series]), colors=COLOURS)
        switches = np.arange(len(GAMES) + 1) * steps
        axes.vlines(switches[1:-1], 0, 1, colors="white", linestyles="dashed", linewidth=1)
        axes.set(title=title, xlim=(0, written[-1]), ylim=(0, 1), xticks=switches)
        axes.set_xlabel("Steps written (the game changes at each dashed line)")
        axes.xaxis.set_major_formatter("{x:,.0f}")
    panels[0].set_ylabel("Share of the sampled steps")
    panels[0].yaxis.set_major_formatter(matplotlib.ticker.PercentFormatter(1))
    figure.legend(areas, GAMES.values(), loc="outside lower center", ncols=len(GAMES), frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8192, help="of each game")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="continual.png", help="the file to write")
    arguments = parser.parse_args()
    if arguments.steps <= 0 or arguments.steps % SPLICES_PER_GAME:
        parser.error(f"--steps must be a positive multiple of {SPLICES_PER_GAME}")
    with tempfile.TemporaryDirectory() as directory, replaysvc.open(directory) as store:
        shares = measure(
            create_tables(store, arguments.steps, arguments.seed), arguments.steps, arguments.seed
        )
    plot(shares, arguments.steps, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
