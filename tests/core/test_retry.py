"""Backoff, and retries within a deadline."""

import random

import pytest

from replaysvc import SchemaError, Unavailable
from replaysvc.core.retry import Backoff, Deadline, retry


def test_pauses_grow_to_their_bound_and_leave_the_users_generator_alone():
    before, backoff = random.getstate(), Backoff(0.25)
    pauses = [backoff.next_pause() for _ in range(2000)]
    assert pauses[0] <= 0.02 and 0.125 <= min(pauses[5:]) < max(pauses) <= 0.25
    assert random.getstate() == before


def test_only_passing_errors_are_retried_and_only_until_the_deadline():
    errors, seen = [Unavailable("a"), Unavailable("b"), SchemaError("c"), Unavailable("d")], []

    def fail():
        raise errors.pop(0)

    with pytest.raises(SchemaError):
        retry(fail, Deadline(60), first_failure=seen.append)
    with pytest.raises(Unavailable, match="d"):
        retry(fail, Deadline(0))
    assert list(map(str, seen)) == ["a"]
