"""A client that uses only what the first release had. The arguments are a folder and two addresses."""

import sys
from pathlib import Path

import numpy as np
from steps import check_streams, check_windows, make_step, make_steps, write_steps

import replaysvc
from replaysvc.transfer import export_data, import_data


def windows(store):
    table = store.create_table("train", 10_000, selector=replaysvc.Prioritized(), mutable=["reward"])
    with table.writer(0) as writer:
        for t in range(50):
            writer.add(make_step(0, t))
        writer.flush()
        writer.extend(make_steps(0, 50, 300))
    for worker in (1, 2, 3):
        write_steps(table, worker, 100)
    assert sorted(check_streams(table)) == [(0, 0, 300), (1, 0, 100), (2, 0, 100), (3, 0, 100)]
    check_windows(table.sample(8, 16, context=1))
    with table.batches(8, 16) as batches:
        for _ in range(10):
            check_windows(next(batches))
    return table


def updates(table):
    batch = table.sample(1, 4)
    table.update(batch.step_ids, {"reward": np.full((1, 4), -7, np.float32)}, priorities=np.ones((1, 4)))
    table.flush()
    rewards = [table.read(s.id, *span)["reward"] for s in table.streams() for span in s.ranges]
    assert (np.concatenate(rewards) == -7).sum() == 4


def transitions(store):
    buffer = replaysvc.ReplayBuffer(table=store.create_table("transitions", 1000))
    for t in range(40):
        buffer.add([float(t)], t, 0.5 * t, [t + 1.0], t % 10 == 9)
    for drawn in (buffer.sample(32), next(buffer.batches(32))):
        assert np.array_equal(drawn.obs + 1, drawn.next_obs)
        assert np.array_equal(drawn.obs[:, 0], drawn.action)
    buffer.close()


def many_workers(store):
    """Several streams of one process, at a pace that a rate limit sets."""
    table = store.create_table("paced", 1000, limiter=replaysvc.SamplesPerInsert(1, 10, tolerance=60))
    with replaysvc.ReplayBuffer(table=table) as buffer:
        for t in range(10):
            if hasattr(buffer, "add_batch"):
                obs = np.full((3, 1), t, np.float32)
                buffer.add_batch(obs, [t] * 3, [0.0] * 3, obs + 1, [False] * 3, [False] * 3)
            for env in range(3 if hasattr(buffer, "add_batch") else 0, 5):
                buffer.add([float(t)], t, 0.0, [t + 1.0], False, env=env)
    assert sorted((s.worker, s.stop, s.open) for s in table.streams()) == [
        (f"0/{n}", 11, False) for n in range(5)
    ]
    for stream in table.streams():
        assert table.read(stream, 0, 11)["obs"][:, 0].tolist() == list(range(11))


def transfers(store, table, folder):
    for format in ("native", "dreamer"):
        assert export_data(store, folder / format, "train", format=format).steps == 600
        assert import_data(folder / format, store, format).steps == 600
        assert len(store.table(format)) == 600
    assert sorted(check_streams(store.table("native"))) == sorted(check_streams(table))


def use(addresses, folder):
    with replaysvc.connect(addresses, timeout=60) as store:
        table = windows(store)
        transfers(store, table, folder)
        updates(table)
        transitions(store)
        many_workers(store)
        table.configure(capacity=100)
        assert store.table("train").settings.capacity == 100 and 0 < len(table) <= 100
        for name in store.tables():
            store.delete_table(name)
        assert store.tables() == []


if __name__ == "__main__":
    use(sys.argv[2], Path(sys.argv[1], "one"))
    use(sys.argv[2:], Path(sys.argv[1], "shards"))
    print(Path(replaysvc.__file__).parents[1])
