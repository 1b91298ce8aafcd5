"""Reverb: its server, and a client that uses `trajectory_writer` and `TrajectoryDataset`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import reverb
import tensorflow as tf

from benchmarks import datasets, timing
from benchmarks.datasets import BATCH, LENGTH

TABLE = "steps"


class Server:
    def __init__(self, port: int, capacity: int) -> None:
        table = reverb.Table(
            TABLE,
            reverb.selectors.Uniform(),
            reverb.selectors.Fifo(),
            capacity,
            reverb.rate_limiters.MinSize(1),
        )
        # Reverb takes a port but no host, so it listens on every interface.
        self._server = reverb.Server([table], port=port)

    def close(self) -> None:
        self._server.stop()


class Client:
    def __init__(self, address: str, server: int) -> None:
        self._address, self._server = address, server

    @contextmanager
    def _windows(self, data: str, chunk: int) -> Iterator[Callable[[Any], None]]:
        """One item for each step, so that every window can be drawn."""
        with reverb.Client(self._address).trajectory_writer(num_keep_alive_refs=LENGTH) as writer:
            for key in datasets.load(data):
                writer.configure((key,), num_keep_alive_refs=LENGTH, max_chunk_length=chunk)
            added = count(1)

            def add(step: Any) -> None:
                writer.append(step)
                if next(added) >= LENGTH:
                    writer.create_item(TABLE, 1.0, {k: v[-LENGTH:] for k, v in writer.history.items()})

            yield add
            writer.flush()

    def fill(self, data: str, steps: int, chunk: int) -> None:
        reverb.Client(self._address).reset(TABLE)
        with self._windows(data, chunk) as add:
            for step in islice(datasets.steps(data), steps):
                add(step)

    def add(self, data: str, seconds: float, chunk: int) -> float:
        return timing.writes(self._windows(data, chunk), datasets.steps(data), seconds)

    def start_actors(self, actors: int, rate: float, chunk: int) -> None:
        self._actors = timing.Actors(lambda _: self._windows("atari", chunk), actors, rate)

    def stop_actors(self) -> float:
        return self._actors.stop()

    def sample(self, data: str, seconds: float, ahead: int) -> timing.Draws:
        item = {key: column[:LENGTH] for key, column in datasets.load(data).items()}
        return self._draws(item, BATCH, seconds, ahead)

    def _draws(self, item: Any, batch: int, seconds: float, ahead: int) -> timing.Draws:
        """`ahead` is the number of batches in flight. They stay tensors, with no copy to NumPy."""
        dataset = reverb.TrajectoryDataset(
            self._address,
            TABLE,
            dtypes=tf.nest.map_structure(lambda value: tf.as_dtype(value.dtype), item),
            shapes=tf.nest.map_structure(lambda value: tf.TensorShape(np.shape(value)), item),
            max_in_flight_samples_per_worker=ahead * batch,
        )
        return timing.draws(iter(dataset.batch(batch).prefetch(2)).__next__, seconds, self._server)
