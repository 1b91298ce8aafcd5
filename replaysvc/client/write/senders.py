"""Gives each writer of a table the sender that it shares with the others."""

import threading

from replaysvc.client.write.destination import Destination
from replaysvc.client.write.outbox import Outbox
from replaysvc.client.write.route import Route
from replaysvc.client.write.table_sender import Source, TableSender
from replaysvc.v1 import replay_pb2 as pb


class Senders:
    """One process's senders to a table: one for each shard that has writers, so a dead one holds up no other.

    They go by the table's id, so the writers of a table that was deleted do not trouble its successor's.
    """

    def __init__(self, route: Route, *, imports: bool = False) -> None:
        """With `imports`, the rate limit ignores the steps, and a stream resumes by its key."""
        self.route = route
        self.changed = threading.Condition(threading.RLock())  # notified after every reply and failure
        self._imports = imports
        self._running: dict[int, TableSender] = {}

    def join(self, home: pb.TableInfo, outbox: Outbox, source: Source) -> None:
        with self.changed:
            self._running = {table_id: one for table_id, one in self._running.items() if not one.stopped}
            sender = self._running.get(home.table_id) or TableSender(
                Destination(self.route, home, imports=self._imports), self.changed
            )
            sender.join(outbox, source)
            self._running[home.table_id] = sender
