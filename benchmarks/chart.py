"""Draws the ratios to peers: `python -m benchmarks.chart JSON IMAGE`. Runs in the `tools` environment."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure


def draw(results: Path, image: Path) -> None:
    figures = [Figure(**entry) for entry in json.loads(results.read_text())["figures"]]
    figures = [figure for figure in reversed(figures) if figure.peer and figure.theirs]
    if not figures:
        sys.exit(f"{results} has no comparison with a peer to draw")
    canvas = Canvas(figsize=(10, 1.2 + 0.3 * len(figures)), layout="constrained")
    axes = canvas.subplots()
    for y, figure in enumerate(figures):
        power = -1 if figure.lower_is_better else 1  # Better is always to the right.
        gain = figure.score**power
        axes.barh(y, gain - 1, left=1, height=0.6, color="#4c8fc7" if gain >= 1 else "#e08a4c")
        axes.text(1.01, y, f"{gain:.2f}x", va="center", transform=axes.get_yaxis_transform())
        if figure.target:
            axes.plot(figure.target**power, y, "k|", markersize=14, markeredgewidth=2)
    axes.set_yticks(range(len(figures)), [f"{figure.name}, vs {figure.beside}" for figure in figures])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.05, y=0.02)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("replaysvc's advantage over the peer (black marks are targets)")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(image, dpi=130)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
