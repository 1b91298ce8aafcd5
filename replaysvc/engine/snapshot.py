"""A table's state as log records."""

import numpy as np

from replaysvc.engine.state import TableState
from replaysvc.storage import journal
from replaysvc.storage.chunk import OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.records import Entry

# Small records, so that damage to one costs little.
_STREAMS_PER_RECORD = 256
_PAGES_PER_RECORD = 1024


def snapshot(state: TableState, *, clean: bool) -> list[Entry]:
    """The caller holds the mutex. `clean` says that all is durable and nothing will follow."""
    contents, index = state.contents, state.contents.index
    streams = list(contents.streams.values())
    entries = [journal.meta_entry(state.meta)]
    for first in range(0, len(streams), _STREAMS_PER_RECORD):
        entries.append(
            journal.streams_entry([s.record() for s in streams[first : first + _STREAMS_PER_RECORD]])
        )
    files = []
    for stream in streams:
        for chunk in stream.chunks:
            body, patch = chunk.version
            if isinstance(body, ChunkFile):
                files.append(body.name)
            if patch and patch.durable:
                files.append(patch.name)
    entries.append(journal.files_entry(added=files))
    for chunk in contents.unsealed:
        assert isinstance(chunk.body, OpenBlocks)
        entries += [journal.block_entry(chunk.name, block, 1.0, 0.0) for block in chunk.body.blocks]
    if index.priorities is not None:
        pages = index.all_pages()
        for some in np.split(pages, range(_PAGES_PER_RECORD, len(pages), _PAGES_PER_RECORD)):
            if len(some):
                saved = journal.PriorityPages(index.page_keys[some], index.priorities[some])
                entries.append(journal.priority_pages_entry(saved))
    entries.append(
        journal.state_entry(state.logged_state() | ({"clean_epoch": state.epoch} if clean else {}))
    )
    return entries
