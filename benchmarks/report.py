"""The Markdown table."""

from collections.abc import Iterable
from statistics import median

from benchmarks.figures import Figure


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _spread(values: list[float]) -> str:
    middle = _number(median(values))
    return f"{middle} ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else middle


def row(figure: Figure) -> str:
    theirs = f"{figure.beside}: {_spread(figure.theirs)}" if figure.theirs else ""
    ratio = f"{_number(figure.score)}x" if figure.theirs else ""
    target = ""
    if figure.target is not None:
        target = f"{'≤' if figure.lower_is_better else '≥'} {figure.target:g}{'x' if figure.theirs else ''}"
    verdict = {None: "", True: "met", False: "**missed**"}[figure.met]
    cells = (figure.name, figure.unit, _spread(figure.ours), theirs, ratio, target, verdict)
    return f"| {' | '.join(cells)} |"


def table(figures: Iterable[Figure]) -> str:
    head = ["| Measurement | Unit | replaysvc | Beside | Ratio | Target | |", "|---" * 7 + "|"]
    return "\n".join([*head, *map(row, figures)])
