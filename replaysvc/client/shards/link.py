"""Write-back across shards: each step's update goes to the shard that its id names."""

import os

import numpy as np

from replaysvc import step_ids
from replaysvc.client.link import Link
from replaysvc.client.shards.shard import Shard
from replaysvc.client.shards.transport import ShardedTransport
from replaysvc.client.update import Update
from replaysvc.client.updater import Updater
from replaysvc.errors import Unavailable

_GLANCE_SECONDS = 0.25


class ShardedLink(Link):
    """Each shard has its own updater, so one that is down holds no other up."""

    transport: ShardedTransport

    def update(self, update: Update) -> None:
        group = self.transport.group
        tables = step_ids.unpack(update.ids)[0]
        named = np.unique(tables)
        if not group.owners.keys() >= set(named.tolist()):
            self.describe()
        for table in named:
            # An id that no shard owns goes to any, which skips and counts it.
            shard = group.owners.get(int(table)) or group.live()[0]
            self._updater(shard).submit(update.pack(self.name, np.flatnonzero(tables == table)))

    def _own_updaters(self) -> list[tuple[Shard, Updater]]:
        shards = self.transport.group.shards
        return [(shard, updater) for shard in shards if (updater := self._updaters.get((os.getpid(), shard)))]

    def wait_for_updates(self, patience: float | None = None) -> None:
        for shard, updater in self._own_updaters():
            while not shard.down:
                try:
                    updater.wait_until_applied(_GLANCE_SECONDS)
                    break
                except Unavailable:
                    if not shard.down:
                        shard.check()

    def flush(self, timeout: float) -> None:
        for _, updater in self._own_updaters():
            updater.flush(timeout)
