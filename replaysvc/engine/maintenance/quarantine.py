"""What happens to a chunk in which damage is found."""

from replaysvc.engine.table.state import TableState, logger
from replaysvc.storage.chunk import ChunkDamage


def quarantine(state: TableState, damage: ChunkDamage) -> None:
    """Stop serving a damaged chunk, and move its files aside. The caller holds no lock."""
    chunk = damage.chunk
    state.resources.check_directory()  # without it every file is missing, and none is damaged
    with chunk.lock:
        with state.locks.changing():
            state.check_open()
            if chunk.dropped:
                return
            lost = state.contents.lose(chunk)
            state.directory.mark_for_quarantine(chunk.file_names())
            state.counters.damaged_files += 1
            state.counters.lost_steps += lost
            state.selection.reset_windows()
            state.wants_snapshot = True
        logger.error(
            "%s: damaged file set aside, %d steps of stream %d are lost: %s",
            *(state.label, lost, chunk.name.stream, damage),
        )
        try:
            state.directory.apply_quarantine()
        except OSError as error:
            logger.error("%s: could not set damaged files aside yet: %s", state.label, error)
    state.work_due.set()
