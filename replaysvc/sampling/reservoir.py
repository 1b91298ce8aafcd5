"""A uniform sample of all the splices ever offered."""

import hashlib
import heapq
import struct

from replaysvc.core.policies import Reservoir
from replaysvc.core.shares import share_of

NO_THRESHOLD = 1 << 64
Splice = tuple[int, int]  # stream, start


class SpliceSample:
    """Keeps the splices with the smallest keys, a key being a seeded hash of the splice's place.

    A key does not depend on when a splice is offered, or how often. So offering whatever a
    crash left on disk gives the sample again, and the only state is `threshold`, the smallest
    key that was turned away. It also keeps the sample uniform when the capacity is raised.
    """

    def __init__(self, settings: Reservoir, table_id: int, threshold: int, shards: int) -> None:
        self.settings = settings
        self.threshold = threshold
        self._limit = share_of(settings.capacity // settings.splice, shards)
        self._seed = table_id if settings.seed is None else settings.seed
        self._largest_first: list[tuple[int, Splice]] = []

    def __len__(self) -> int:
        return len(self._largest_first)

    def splices(self) -> list[Splice]:
        return sorted(splice for _, splice in self._largest_first)

    def offer(self, splice: Splice) -> Splice | None:
        """Return the splice that leaves: this one, the one it displaces, or None."""
        digest = hashlib.blake2b(struct.pack("<QQQ", self._seed, *splice), digest_size=8).digest()
        key = int.from_bytes(digest, "little")
        if key >= self.threshold:
            return splice
        heapq.heappush(self._largest_first, (-key, splice))
        if len(self) <= self._limit:
            return None
        negated, leaving = heapq.heappop(self._largest_first)
        self.threshold = -negated
        return leaving
