"""Prioritized n-step double DQN on CartPole, with actor processes that feed a running server.

A rate limit holds the updates per step fixed, however fast either side runs.
"""

import copy

import cartpole
import numpy as np

import replaysvc
from replaysvc.gymnasium import Collector

BATCH = 256
STEPS_PER_UPDATE = 8
WARM_UP_STEPS = 1000
EXPLORING_STEPS = 4000  # of each actor, over which epsilon falls
LEARNING_RATE = 2e-3
REWARD_SCALE = 0.1
TARGET_PERIOD = 50  # in updates, like the next two
PUBLISH_PERIOD = 25
TEST_PERIOD = 250


def relu(x):
    return np.maximum(x, 0)


def act(table, policies, worker, seed):
    rng, steps = np.random.default_rng([seed, worker]), 0

    def policy(obs):
        if rng.random() < max(0.05, 1 - steps / EXPLORING_STEPS):
            return rng.integers(2)
        return cartpole.forward(parameters, obs, relu).argmax()

    buffer = replaysvc.ReplayBuffer(table=table, worker=worker, timeout=cartpole.TIMEOUT)
    collector = Collector(cartpole.make_env(), buffer, seed=int(rng.integers(2**31)))
    while True:
        parameters = cartpole.receive(policies)
        collector.collect(policy, 100)
        steps += 100


def learn(table, policies, seed, steps):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network = cartpole.make_network(2, 64, torch.nn.ReLU)
    target_network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    buffer = replaysvc.ReplayBuffer(table=table, n_step=5, gamma=0.99)
    checkpoints = cartpole.Checkpoints(relu)
    updates = max(1, (steps - WARM_UP_STEPS) // STEPS_PER_UPDATE)

    with policies.writer("learner") as publisher:
        for update in range(updates):
            if update % PUBLISH_PERIOD == 0:
                publisher.add(cartpole.export(network))
            if update % TARGET_PERIOD == 0:
                target_network.load_state_dict(network.state_dict())
            progress = update / updates
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - progress)

            t = buffer.sample(BATCH, beta=0.4 + 0.6 * progress, timeout=cartpole.TIMEOUT)
            t = t.torch(action_column=True)
            with torch.no_grad():
                best = network(t.next_obs).argmax(1, keepdim=True)
                next_value = target_network(t.next_obs).gather(1, best)[:, 0]
            target = REWARD_SCALE * t.reward + t.discount * next_value
            td_errors = target - network(t.obs).gather(1, t.action)[:, 0]
            buffer.update_priorities(t, td_errors)
            loss = (t.weight * td_errors.square()).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            done = update + 1
            due = done % TEST_PERIOD == 0 or done == updates
            if due and checkpoints.is_solved(cartpole.export(network), table.stats()["inserted"]):
                break
    buffer.flush()
    checkpoints.report()


def main():
    arguments = cartpole.parse_arguments(__doc__, steps=60_000)
    with cartpole.scratch_tables(arguments.address, "dqn") as create_table:
        table = create_table(
            "transitions",
            100_000,
            selector=replaysvc.Prioritized(exponent=0.6),
            limiter=replaysvc.SamplesPerInsert(BATCH / STEPS_PER_UPDATE, min_steps=WARM_UP_STEPS),
        )
        policies = create_table("policy", 1)  # holds only the newest
        actors = [(table, policies, worker, arguments.seed) for worker in range(cartpole.ACTORS)]
        with cartpole.actor_processes(act, actors):
            learn(table, policies, arguments.seed, arguments.steps)


if __name__ == "__main__":
    main()
