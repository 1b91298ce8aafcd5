"""Shards, actors and a learner on a Ray cluster: the one at RAY_ADDRESS, or else a new local one.

python client/ray_example.py --data data/ray --shards 2
"""

import argparse
import sys

import numpy as np
import ray

import replaysvc
import replaysvc.ray


@ray.remote
class Actor:
    """Plays a random walk. Its writer is one stream, which lives on one shard."""

    def __init__(self, table: replaysvc.Table, worker: int) -> None:
        self.writer = table.writer(worker)
        self.rng = np.random.default_rng(worker)

    def play_episode(self, length: int = 200) -> int:
        state = np.zeros(8, np.float32)
        for t in range(length):
            action = self.rng.uniform(-1, 1, 8).astype(np.float32)
            reward = -np.abs(state).mean()
            self.writer.add({"state": state, "action": action, "reward": reward, "is_first": t == 0})
            state = state + 0.1 * action
        return length

    def close(self) -> None:
        self.writer.close()  # Ray ends an actor without running its exit hooks


@ray.remote
def learn(table: replaysvc.Table, count: int) -> float:
    with table.batches(16, 64) as batches:
        rewards = [next(batches)["reward"].mean() for _ in range(count)]  # a real learner trains here
    return float(np.mean(rewards))


def main() -> None:
    parser = argparse.ArgumentParser(description="Run shards, actors and a learner on Ray.")
    parser.add_argument("--data", default="data/ray", help="where each node keeps its shards")
    parser.add_argument("--shards", type=int, help="default: those that exist, or one for each node")
    parser.add_argument("--table", default="train")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--batches", type=int, default=200)
    args = parser.parse_args()

    ray.init(include_dashboard=False)
    store = replaysvc.ray.start(args.data, args.shards)
    try:
        print("steps from earlier runs:", {name: len(store.table(name)) for name in store.tables()})
        table = store.create_table(args.table, capacity=1_000_000)
        actors = [Actor.remote(table, worker) for worker in range(args.actors)]
        learner = learn.remote(table, args.batches)
        while not ray.wait([learner], timeout=0.1)[0]:
            ray.get([actor.play_episode.remote() for actor in actors])
        ray.get([actor.close.remote() for actor in actors])
        print(f"{args.batches} batches from {len(table)} steps, mean reward {ray.get(learner):.3f}")
    finally:
        replaysvc.ray.stop(store)


if __name__ == "__main__":
    try:
        main()
    except replaysvc.ReplayError as error:
        sys.exit(f"error: {error}")
