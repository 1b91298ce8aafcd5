"""Checks of observed frequencies."""

from scipy import stats


def assert_frequencies(counts, chances):
    """A chi-squared test of a Counter against exact chances. Draws are seeded, so it cannot flake."""
    assert set(counts) <= {key for key, chance in chances.items() if chance > 0}
    total = sum(counts.values())
    possible = [key for key, chance in chances.items() if chance > 0]
    result = stats.chisquare([counts[key] for key in possible], [chances[key] * total for key in possible])
    assert result.pvalue > 1e-6, result
