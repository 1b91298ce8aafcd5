"""Brings a table of format 1 into the present format.

Recovery takes its chunk files for segments of one chunk each, and the first manifest lists them. What is
left is ordinary compaction, which deletes each file once its chunk has moved. So a kill at any point leaves
a table that opens, and the disk holds little twice.
"""

import time
from collections.abc import Callable

from replaysvc.core.errors import ReplayError
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.table.state import TableState, logger
from replaysvc.storage import names
from replaysvc.storage.patch import Patch

_REPORT_SECONDS = 5


def upgrade(state: TableState, maintainer: Maintainer, compact_patch: Callable[[Patch], object]) -> None:
    """If the disk refuses, the table serves from the old files, and maintenance moves them when it can."""

    def remaining() -> list[str]:
        with state.locks.mutex:
            return list(filter(names.is_format_1, state.data_files()))

    if not (total := len(remaining())):
        return
    # A warning, since a program that opens a directory has usually not set up logging.
    logger.warning("%s: upgrading %d files of format 1. It is safe to interrupt.", state.label, total)
    reported = time.monotonic()

    def report() -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            logger.warning("%s: upgraded %d of %d files", state.label, total - len(remaining()), total)

    try:
        with state.locks.mutex:
            patches = [patch for patch in state.contents.stored.patches if names.is_format_1(patch.name)]
        for patch in patches:
            compact_patch(patch)
            with state.locks.files:
                maintainer.delete_unused()
            report()
        with state.locks.files:
            while numbers := [
                n for n, s in state.files.segments.items() if names.is_format_1(s.name) and s.live
            ]:
                maintainer.sealer.compact(numbers)
                maintainer.delete_unused()
                report()
            maintainer.delete_unused()
            maintainer.committer.rewrite_manifest()
    except (OSError, ReplayError) as error:
        logger.error("%s: the upgrade is put off, and the table is served as it is: %s", state.label, error)
    else:
        logger.warning("%s: upgraded %d of %d files", state.label, total, total)
