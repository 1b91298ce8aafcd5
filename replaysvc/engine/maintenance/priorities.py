"""Saves priorities bit by bit, so that the work follows the changes and not the size of the table."""

from replaysvc.core.locks import requires
from replaysvc.core.page_table import PAGE
from replaysvc.engine.maintenance.committer import Committer
from replaysvc.engine.maintenance.snapshot import unsaved_priorities
from replaysvc.engine.table.state import TableState
from replaysvc.sampling.pages import Pages
from replaysvc.storage import format, journal, names, records
from replaysvc.storage.edit import Edit

WORTH_SAVING = 1 << 17  # fewer changes than this stay in the log
_MIN_FILES, _MAX_FILES = 4, 512  # that a table comes to have, about


@requires("files")
def save_priorities(state: TableState, committer: Committer, *, always: bool = False) -> None:
    """Write a file with the priorities that changed, and with as many again that only the oldest files hold.

    Those files become obsolete in turn, so all of them together stay in proportion to the table.
    """
    files, pages = state.files, state.contents.index.pages
    if pages is None or pages.unsaved_count < (1 if always else WORTH_SAVING):
        return
    committer.repair()
    name = names.numbered(number := files.take_number(), names.PRIORITIES)
    with state.locks.mutex:
        kept = _restate_oldest(pages, list(files.priority_files))
        files.being_saved = updates = unsaved_priorities(pages)
        keys = pages.keys[pages.mark_saved(number)]

    def adopt() -> None:
        files.retire(files.priority_files.keys() - kept)
        files.priority_files = {old: files.priority_files[old] for old in kept} | {name: size}

    try:
        entries = list(map(journal.priorities_entry, updates))
        size = records.write_file(state.directory, name, format.PRIORITIES, entries)
        state.directory.sync()
        committer.commit(Edit(facts={"priority_files": [*kept, name]}), adopt)
    except BaseException:
        with state.locks.mutex:
            pages.mark_unsaved(pages.pages(keys))
            files.retire([name])
        raise
    finally:
        files.being_saved = []


def _restate_oldest(pages: Pages, files: list[str]) -> list[str]:
    """Mark some pages of the oldest files as unsaved, and return the files that will still be needed."""
    allowance = 1 + max(pages.unsaved_count // PAGE, pages.count // _MAX_FILES)
    while len(files) >= _MIN_FILES:
        own = pages.needing(names.number_of(files[0]))
        pages.mark_unsaved(own[:allowance])
        if (allowance := allowance - len(own)) < 0:
            break
        files = files[1:]
    return files
