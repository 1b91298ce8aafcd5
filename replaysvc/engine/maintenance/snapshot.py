"""A table's state as log records."""

import dataclasses
from typing import Any

import numpy as np

from replaysvc.core.locks import requires
from replaysvc.engine.table.state import TableState
from replaysvc.storage import journal
from replaysvc.storage.chunk import OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.records import Entry

# Small records, so that damage to one costs little.
_STREAMS_PER_RECORD = 256
_PAGES_PER_RECORD = 1024
_EPOCHS_KEPT = 8


def saved_state(state: TableState) -> dict[str, Any]:
    """The numbers that cannot be worked out from the steps."""
    contents, sample = state.contents, state.contents.long_term.sample
    return dataclasses.asdict(state.counters) | {
        "next_arrival": contents.index.next_arrival,
        "next_stream": contents.streams.next_number,
        "splices_offered": contents.long_term.offered,
        "threshold": None if sample is None else sample.threshold,
        "balance": state.selection.balance,
    }


def logged_state(state: TableState) -> dict[str, Any]:
    """With the tickets of flushed updates, which would mean nothing in a copy of the table."""
    return saved_state(state) | {"flushed": list(state.write_back.flushed_tickets.items())[-_EPOCHS_KEPT:]}


@requires("mutex")
def snapshot(state: TableState, *, clean: bool) -> list[Entry]:
    """`clean` says that all is durable and nothing will follow."""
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
    for chunk in contents.chunks.unsealed:
        assert isinstance(chunk.body, OpenBlocks)
        entries += [journal.block_entry(chunk.name, block, 1.0, 0.0) for block in chunk.body.blocks]
    if index.priorities is not None:
        pages = index.all_pages()
        for some in np.split(pages, range(_PAGES_PER_RECORD, len(pages), _PAGES_PER_RECORD)):
            if len(some):
                saved = journal.PriorityPages(index.page_keys[some], index.priorities[some])
                entries.append(journal.priority_pages_entry(saved))
    entries.append(
        journal.state_entry(logged_state(state) | ({"clean_epoch": state.write_back.epoch} if clean else {}))
    )
    return entries
