"""The table of a buffer that was given none: in a temporary store, or in a directory where it resumes."""

from replaysvc.client import store as stores
from replaysvc.client.table import Table
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, SettingsError
from replaysvc.core.paths import FilePath
from replaysvc.core.policies import Selector, Uniform

_NAME = "transitions"
_LINGER_SECONDS = 0.25  # only the buffer draws from it, and that fetches its steps when it needs them


def open_own_table(
    capacity: int | None, selector: Selector | None, directory: FilePath | None
) -> tuple[stores.Store, Table]:
    if capacity is None:
        raise InvalidRequest("A ReplayBuffer needs a capacity, or a table= to work on.")
    capacity = limits.check_int("capacity", capacity, 2, limits.CAPACITY)  # one transition takes two rows
    if getattr(selector, "consumes", False):
        raise InvalidRequest("A ReplayBuffer draws at random, so its selector cannot be Fifo().")
    store = stores.open_temporary("replaysvc-buffer-") if directory is None else stores.open(directory)
    try:
        if _NAME not in store.tables():
            store.create_table(_NAME, capacity, selector=selector or Uniform())
        table = store.table(_NAME)
        table._link.senders.get().linger = _LINGER_SECONDS
        if capacity < (held := len(table)):
            raise SettingsError(
                f"The buffer in {directory} holds {held} steps, and a capacity of {capacity} would delete "
                "some for good. Give a larger one, or another directory. Nothing was changed."
            )
        table.configure(capacity=capacity, selector=selector or Uniform())
        return store, table
    except BaseException:
        store.close()
        raise
