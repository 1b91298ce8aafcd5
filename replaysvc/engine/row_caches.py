"""The row caches of a store, and how they share its memory."""

import threading

from replaysvc.core.schema import Array, Column
from replaysvc.storage.block_reading import DecodedBlocks
from replaysvc.storage.row_cache import RowCache


class RowCaches:
    """Each may have an equal share, and also what the others will not need before they have doubled."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._caches: dict[tuple[object, int], RowCache] = {}  # replaced whole, so that reading needs no lock
        self._lock = threading.Lock()

    def get(self, table: object, column: Column, expected_rows: int) -> RowCache:
        """`table` is its state, since a restore makes another table of the same id."""
        with self._lock:
            if (key := (table, column.index)) not in self._caches:
                self._caches = {**self._caches, key: RowCache(column, expected_rows)}
            return self._caches[key]

    def of(self, table: object) -> list[RowCache]:
        return [cache for key, cache in self._caches.items() if key[0] is table]

    def drop(self, table: object) -> None:
        with self._lock:
            self._caches = {key: cache for key, cache in self._caches.items() if key[0] is not table}

    def offer(self, cache: RowCache, blocks: DecodedBlocks) -> Array | None:
        """As `RowCache.admit`, with the room that it has."""
        room = self._room(cache)
        with cache.lock:
            return cache.admit(blocks, room)

    def _room(self, cache: RowCache) -> int:
        """The bytes by which it may grow. To give it its share, those beyond their own start afresh."""
        caches = list(self._caches.values())
        if cache not in caches:
            return 0
        share = self._limit // len(caches)
        claims = {one: min(share, max(2 * one.size, share // 64, one.least_room)) for one in caches}
        spare = self._limit - sum(claims.values())
        if self._limit - sum(one.size for one in caches) < claims[cache] - cache.size >> 1:
            for one in caches:
                if one.size > spare + claims[one]:
                    with one.lock:
                        one.clear()
        return min(spare + claims[cache] - cache.size, self._limit - sum(one.size for one in caches))
