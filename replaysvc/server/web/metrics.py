"""Prometheus metrics. The only label that users name is the table, and tables are limited in number."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from replaysvc import __version__
from replaysvc.engine.store import Engine
from replaysvc.engine.table.budget import own_capacity
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.stats import table_stats
from replaysvc.protocol import wire
from replaysvc.server.web.activity import open_tables

_LATENCY_BUCKETS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5, 15, 60)
_FAILURES = ("StorageFull", "StorageError", "InternalError")  # the outcomes that deploy/alerts.yaml watches
# By the figure's key: the metric's name, and its help.
_GAUGES = {
    "steps": ("steps", "Steps in the FIFO."),
    "capacity": ("capacity_steps", "The most steps that the FIFO holds on this server."),
    "long_term_steps": ("long_term_steps", "Steps in the reservoir."),
    "online_steps": ("online_steps", "Steps that the online queue has yet to serve."),
    "streams": ("streams", "Streams with steps in the FIFO."),
    "writers": ("writers", "Connected writers."),
    "chunks": ("chunks", "Chunks, sealed or not."),
    "disk_bytes": ("disk_bytes", "The size of the table's files."),
    "checkpoint_bytes": ("checkpoint_bytes", "The disk that only the table's checkpoints hold."),
    "raw_bytes": ("raw_bytes", "The size of the table's chunks before compression."),
    "stored_bytes": ("stored_bytes", "The size of the table's chunks after compression."),
    "cache_bytes": ("cache_bytes", "Memory in unsealed chunks and decoded rows."),
    "replay_ratio": ("replay_ratio", "Sampled steps per inserted step, since the table was made."),
    "limiter_ratio": ("limiter_ratio", "The replay ratio that the rate limiter holds."),
    "limiter_balance": ("limiter_balance_steps", "Sampled steps that inserts have earned and not yet used."),
}
_COUNTERS = {
    "inserted": ("inserted_steps", "Steps taken in."),
    "sampled": ("sampled_steps", "Steps sampled for training, context not counted."),
    "batches": ("batches", "Batches sampled for training."),
    "updated": ("updated_steps", "Steps whose priority or fields were rewritten."),
    "updates_skipped": ("skipped_updates", "Updates of steps that were already evicted."),
    "dropped": ("dropped_steps", "Steps that a Fifo table never served."),
    "cache_hits": ("cache_hits", "Rows found in the cache of decoded rows."),
    "cache_misses": ("cache_misses", "Rows that had to be read and decoded."),
    "damaged_files": ("damaged_files", "Damaged files that were set aside."),
    "lost_steps": ("lost_steps", "Steps lost with damaged files."),
}


class Metrics(Collector):
    """Only requests are counted as they happen. The rest is read from the tables at each scrape."""

    def __init__(self, engine: Engine, ready: threading.Event) -> None:
        self._engine = engine
        self._ready = ready
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)
        prometheus.Info("replaysvc", "The server's version.", registry=self.registry).info(
            {"version": __version__}
        )
        self._requests = prometheus.Counter(
            "replaysvc_requests", "Requests answered.", ["method", "outcome"], registry=None
        )
        # Prometheus sees no rise in a series whose first sample is already 1.
        for method in wire.SERVICE.methods:
            for outcome in _FAILURES:
                self._requests.labels(method.name, outcome)
        self._latency = prometheus.Histogram(
            "replaysvc_request_seconds",
            "The time from having a request to having its reply, waits included.",
            ["method"],
            buckets=_LATENCY_BUCKETS,
            registry=None,
        )
        self._series: dict[tuple[str, str], tuple[prometheus.Counter, prometheus.Histogram]] = {}

    def observe(self, method: str, outcome: str, seconds: float) -> None:
        # Looking a series up by its labels costs more than updating it.
        if (series := self._series.get((method, outcome))) is None:
            series = self._requests.labels(method, outcome), self._latency.labels(method)
            self._series[method, outcome] = series
        series[0].inc()
        series[1].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        # The library's own switch for the `_created` series would turn them off for the whole process.
        for family in (*self._requests.collect(), *self._latency.collect()):
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        ready, resources = self._ready.is_set(), self._engine.resources
        yield GaugeMetricFamily("replaysvc_ready", "1 once recovery has finished.", ready)
        yield GaugeMetricFamily(
            "replaysvc_cache_limit_bytes", "The cache that all tables share.", resources.cache_size
        )
        with contextlib.suppress(OSError):  # a failing disk is when the other figures matter most
            free, size = resources.fs.space(resources.path)
            yield GaugeMetricFamily("replaysvc_disk_free_bytes", "Free space on the data's disk.", free)
            yield GaugeMetricFamily("replaysvc_disk_size_bytes", "The size of the data's disk.", size)
        states = {table.state.meta.name: table.state for table in open_tables(self._engine)} if ready else {}
        yield from _figures({name: _stats(state) for name, state in states.items()})
        yield from _waits(states)


def _stats(state: TableState) -> dict[str, Any]:
    stats = table_stats(state) | {"capacity": own_capacity(state)}
    stats["replay_ratio"] = stats["sampled"] / max(1, stats["inserted"])
    if limiter := state.meta.settings.limiter:
        stats["limiter_ratio"] = limiter.ratio
    return stats


def _figures(tables: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    for kind, figures in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for key, (name, help) in figures.items():
            family = kind(f"replaysvc_{name}", help, labels=["table"])
            for table, stats in tables.items():
                if key in stats:
                    family.add_metric([table], stats[key])
            yield family
    syncs = SummaryMetricFamily("replaysvc_fsync_seconds", "Syncs of the table's log.", labels=["table"])
    for table, stats in tables.items():
        syncs.add_metric([table], stats["fsyncs"], stats["fsync_seconds"])
    yield syncs


def _waits(states: dict[str, TableState]) -> Iterator[Metric]:
    waiting = GaugeMetricFamily("replaysvc_waiting", "Callers that wait now.", labels=["table", "role"])
    seconds = CounterMetricFamily(
        "replaysvc_wait_seconds",
        "Time spent waiting, summed over callers.",
        labels=["table", "role", "reason"],
    )
    for table, state in states.items():
        for role, room in (("learner", state.learners), ("writer", state.writers)):
            waiting.add_metric([table, role], len(room.waiters()))
            for reason, total in room.seconds_by_reason().items():
                seconds.add_metric([table, role, reason], total)
    yield waiting
    yield seconds
