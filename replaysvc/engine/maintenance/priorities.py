"""Saves priorities bit by bit, so that the work follows the changes and not the size of the table."""

from replaysvc.core.locks import requires
from replaysvc.engine.maintenance.committer import Committer
from replaysvc.engine.maintenance.snapshot import unsaved_priorities
from replaysvc.engine.table.state import TableState
from replaysvc.sampling.pages import PAGE, Pages
from replaysvc.storage import format, journal, names, records
from replaysvc.storage.edit import Edit

WORTH_SAVING = 1 << 17  # fewer changes than this stay in the log
_FILES_PER_ROUND = 512  # at most


@requires("files")
def save_priorities(state: TableState, committer: Committer, *, at_least: int = WORTH_SAVING) -> None:
    """Write a file with the priorities that changed, and with as many again of the others, in turn.

    Once such a round has passed over the whole table, the files from before it are obsolete.
    """
    files, pages = state.files, state.contents.index.pages
    if pages is None or pages.unsaved_count < at_least:
        return
    committer.repair()
    name = names.numbered(number := files.take_number(), names.PRIORITIES)
    with state.locks.mutex:
        cursor, began = files.sweep if files.sweep[1] else (0, number)
        cursor = _mark_next_in_turn(pages, cursor)
        updates, own = unsaved_priorities(pages), pages.unsaved_pages()
        keys, pages.unsaved_count = pages.keys[own], 0
        pages.mark_saved(own)
    kept = [old for old in files.priority_files if cursor or names.number_of(old) >= began]
    sweep = (cursor, began) if cursor else (0, 0)

    def adopt() -> None:
        files.retire(files.priority_files.keys() - kept)
        files.priority_files = {old: files.priority_files[old] for old in kept} | {name: size}
        files.sweep = sweep

    try:
        size = records.write_file(
            state.directory, name, format.PRIORITIES, list(map(journal.priorities_entry, updates))
        )
        state.directory.sync()
        committer.commit(Edit(facts={"priority_files": [*kept, name], "sweep": sweep}), adopt)
    except BaseException:
        with state.locks.mutex:
            pages.mark_unsaved(pages.pages(keys))
            files.retire([name])
        raise


def _mark_next_in_turn(pages: Pages, cursor: int) -> int:
    """Return the key from which to go on, or 0 if the round is over."""
    count = 1 + max(pages.unsaved_count // PAGE, pages.count // _FILES_PER_ROUND)
    own = pages.in_order(cursor, count + 2)
    own = own[pages.keys[own] >= cursor]
    pages.mark_unsaved(own[:count])
    return int(pages.keys[own[count]]) if len(own) > count else 0
