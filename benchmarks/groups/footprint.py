"""Disk and memory. These hardly vary, so each is measured once."""

import io
from collections.abc import Iterator

import numpy as np

from benchmarks import datasets, linux
from benchmarks.bench import Bench
from benchmarks.figures import Figure
from benchmarks.service import Service


def _npz_bytes(slab: datasets.Columns) -> int:
    np.savez_compressed(file := io.BytesIO(), **slab)
    return file.getbuffer().nbytes


def disk(bench: Bench) -> Iterator[Figure]:
    steps = 2 * datasets.CHUNK
    for data, title in datasets.TITLES.items():
        npz = sum(map(_npz_bytes, datasets.slabs(data, steps)))
        for method, manner in (("fill", ""), ("trickle", ", a step a message")):
            service = Service(bench)
            service.client.call("create", steps, [])
            service.client.call(method, data, steps)
            service.stop()
            ours = linux.disk_bytes(service.folder)
            name = f"Disk, {title}{manner}"
            yield Figure(name, "B/step", [ours / steps], ".npz", [npz / steps], 1.15, lower_is_better=True)


def memory(bench: Bench) -> Iterator[Figure]:
    steps = 5 * 10**9 // datasets.load("atari")["obs"][0].nbytes + 1
    service = Service.filled(bench, "atari", steps, cache_size="64MiB")
    service.client.call("sample", 3 * bench.seconds)
    peak = linux.peak_rss(service.pid) / 2**20
    yield Figure(
        "Peak server memory, 5 GB of frames, 64 MiB cache", "MiB", [peak], target=320, lower_is_better=True
    )
