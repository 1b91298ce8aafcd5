"""The suite runs with checks that each method's caller holds its locks."""

import numpy as np
import pytest

from replaysvc.core import locks
from tests.support.promises import InspectedStore
from tests.support.steps import write_steps


def test_a_change_without_both_locks_is_caught(tmp_path):
    with InspectedStore(tmp_path) as store:
        write_steps(store.create_table("t", 100), 0, 10)
        state = store.engine.table("t").state
        for held, missing in ((state.locks.mutex, "write"), (state.locks.writing(), "mutex")):
            with held, pytest.raises(AssertionError, match=rf"Contents.trim needs \['{missing}'\]"):
                state.contents.trim(np.array([1]), np.array([5]))
        assert (len(locks.violations), len(store.table("t"))) == (2, 10)
        locks.violations.clear()
