"""What a store has promised its clients so far, and the check that it kept its word.

Steps have two mutable fields, `latent` and `version`, that always belong together, and a
rewrite to version v also sets the priority to v + 1. So a torn or stale value shows.
"""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from replaysvc.client.store import Store
from replaysvc.client.transport.local import LocalTransport
from replaysvc.engine.store import Engine
from replaysvc.sampling.reservoir import NO_THRESHOLD, SpliceSample
from tests.support.steps import assert_steps, check_windows, make_steps

MUTABLE = ["latent", "version"]
_NOISE = np.random.default_rng(0).integers(0, 2**32, (509, 200), np.uint32)


def latents(workers, positions, versions):
    """Rows that do not compress."""
    key = np.asarray(workers, np.int64) * 1_000_003 + positions * 8191 + versions * 127
    return _NOISE[key % len(_NOISE)] + key[..., None].astype(np.uint32)


def versioned_steps(worker, start, stop):
    versions = np.zeros(stop - start, np.int64)
    rows = latents(worker, np.arange(start, stop), versions)
    return make_steps(worker, start, stop) | {"latent": rows, "version": versions}


def rewrite(table, batch, version):
    versions = np.full(batch["t"].shape, version, np.int64)
    values = {"latent": latents(batch["worker"], batch["t"], versions), "version": versions}
    table.update(batch.step_ids, values, priorities=versions + 1.0)


def steps_of(batch):
    return list(zip(batch["worker"].ravel().tolist(), batch["t"].ravel().tolist(), strict=True))


def check_whole_values(batch):
    expected = latents(batch["worker"], batch["t"], batch["version"])
    assert np.array_equal(batch["latent"], expected), "a step's mutable fields are of different versions"


def check_sample(batch):
    check_windows(batch)
    check_whole_values(batch)


class InspectedStore(Store):
    """A store in this process, with its engine in reach."""

    def __init__(self, path, fs=None, **options):
        self.engine = Engine(str(path), fs=fs, **options)
        self.engine.recover()
        super().__init__(LocalTransport(self.engine))


@dataclass
class Promise:
    """About one table. While a call is under way, it allows both outcomes."""

    must_exist: bool = True
    capacities: tuple = ()
    streams: dict = field(default_factory=dict)  # worker: stream id
    flushed: dict = field(default_factory=dict)  # worker: steps
    order: list | None = None  # every (worker, position) given so far, if their order is known
    flushed_versions: dict = field(default_factory=dict)  # (worker, position): version
    newest_version: int = 0
    sampled: tuple = (0, float("inf"))  # at least, at most
    checkpoints: dict = field(default_factory=dict)  # name: what a restore must give
    or_else: "Promise | None" = None  # while a restore is under way

    def copy(self):
        return Promise(**{k: v.copy() if isinstance(v, dict | list) else v for k, v in vars(self).items()})


def _number(worker):
    """Environment 2 of the vector writer 10 writes the steps of worker 12."""
    return sum(map(int, str(worker).split("/")))


def check_table(store, name, promise):
    """Nothing may be writing to the table."""
    table, state = store.table(name), store.engine.table(name).state
    stats, settings = table.stats(), table.settings
    streams = [dataclasses.replace(stream, worker=_number(stream.worker)) for stream in table.streams()]
    if promise.or_else and stats["inserted"] == len(promise.or_else.order):
        promise = promise.or_else
    assert (stats["damaged_files"], stats["lost_steps"]) == (0, 0)
    assert settings.capacity in promise.capacities
    inserted = stats["inserted"]
    assert len(table) == min(inserted, settings.capacity)
    assert all(len(stream.ranges) <= 1 for stream in streams), "a stream has a gap"
    assert len({stream.worker for stream in streams}) == len(streams), "a writer has two streams"

    if promise.order is None:
        lengths = Counter(
            {
                stream.worker: stream.next
                for stream in state.contents.streams.listed(state.contents.index.order)
            }
        )
    else:
        lengths = Counter(worker for worker, _ in promise.order[:inserted])
        live = {(s.worker, position) for s in streams for position in range(s.start, s.stop)}
        assert live == set(promise.order[:inserted][-settings.capacity :])
    assert lengths.total() == inserted
    assert all(lengths[worker] >= count for worker, count in promise.flushed.items()), (
        "flushed steps are lost"
    )

    for stream in streams:
        assert stream.id == promise.streams[stream.worker]
        for start, stop in (*stream.ranges, *stream.long_term):
            _check_range(table, state, stream, start, stop, promise)
    if settings.reservoir:
        _check_reservoir(settings.reservoir, streams, stats, lengths, promise)
    assert promise.sampled[0] <= stats["sampled"] <= promise.sampled[1]
    if limiter := settings.limiter:
        earned = limiter.ratio * max(0, inserted - limiter.min_steps)
        assert stats["limiter_balance"] == earned - stats["sampled"]
    if table.count_windows(5):
        check_sample(table.sample(4, 5, mode="eval", seed=0, timeout=30))


def _check_range(table, state, stream, start, stop, promise):
    steps = table.read(stream.id, start, stop)
    assert_steps(steps, stream.worker, start, stop)
    check_whole_values(steps)
    oldest = np.array([promise.flushed_versions.get(step, 0) for step in steps_of(steps)])
    found = {"value": steps["version"]}
    if state.meta.settings.selector.prioritized:
        pages = state.contents.index.pages
        found["priority"] = (
            pages.priorities.take(pages.places(np.full(stop - start, stream.id), steps["t"])) - 1
        )
    for what, versions in found.items():
        assert (oldest <= versions).all(), f"a flushed {what} of worker {stream.worker} is lost"
        assert (versions <= promise.newest_version).all()


def _check_reservoir(settings, streams, stats, lengths, promise):
    uninterrupted = SpliceSample(settings, table_id=0, threshold=NO_THRESHOLD, shards=1)
    for worker, length in lengths.items():
        for start in range(0, length - settings.splice + 1, settings.splice):
            uninterrupted.offer((promise.streams[worker], start))
    assert [(s.id, start) for s in streams for start, _ in s.long_term] == uninterrupted.splices()
    assert stats["splices_offered"] == sum(length // settings.splice for length in lengths.values())


def check_store(store, promises):
    required = {name for name, promise in promises.items() if promise.must_exist}
    assert required <= set(store.tables()) <= set(promises)
    for name in store.tables():
        check_table(store, name, promises[name])


def check_checkpoints(store, promises):
    """It restores each in turn, so it comes last."""
    for name, promise in promises["main"].checkpoints.items() if "main" in promises else ():
        store.table("main").restore(name)
        check_table(store, "main", promise)
