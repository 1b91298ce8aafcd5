"""PPO on CartPole, with actor processes that feed a running server through a Fifo table.

Each actor takes a policy from a queue of its own and plays one rollout with it. So every step is
on-policy and is served once, however fast either side runs.
"""

import contextlib

import cartpole
import numpy as np

import replaysvc

ROLLOUT = 512  # steps of each actor
EPOCHS = 10
MINIBATCH = 256
LEARNING_RATE = 1e-3
GAMMA = 0.98
CLIP = 0.2
TEST_PERIOD = 4  # in rollouts


def act(queue, policies, worker, seed):
    rng, env = np.random.default_rng([seed, worker]), cartpole.make_env()
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    with queue.writer(worker, timeout=cartpole.TIMEOUT) as writer:
        while True:
            parameters = cartpole.receive(policies)
            for _ in range(ROLLOUT):
                logits = cartpole.forward(parameters, obs, np.tanh)
                action = (logits + rng.gumbel(size=2)).argmax()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                writer.add(
                    {
                        "obs": obs,
                        "action": action,
                        "log_prob": logits[action] - np.logaddexp(*logits),
                        "reward": reward,
                        "next_obs": next_obs,
                        "terminated": terminated,
                        "truncated": truncated,
                        "worker": worker,
                    }
                )
                obs = env.reset()[0] if terminated or truncated else next_obs


def learn(queue, policy_queues, seed, steps):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    actor, critic = (cartpole.make_network(outputs, 64, torch.nn.Tanh) for outputs in (2, 1))
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, fused=True)
    checkpoints = cartpole.Checkpoints(np.tanh)
    rollouts = max(1, steps // (cartpole.ACTORS * ROLLOUT))

    def next_rollout():
        batch = queue.sample(cartpole.ACTORS, ROLLOUT, timeout=cartpole.TIMEOUT)
        # Rows come in the order in which they were finished. Sorting them makes a run repeatable.
        order = batch["worker"][:, 0].argsort()
        batch = replaysvc.Batch({name: array[order] for name, array in batch.items()}).torch()
        with torch.no_grad():
            values, next_values = critic(batch["obs"])[..., 0], critic(batch["next_obs"])[..., 0]
        advantages, returns = replaysvc.gae(
            batch["reward"], values, next_values, batch["terminated"], batch["truncated"], GAMMA, axis=1
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return replaysvc.Rollout(batch, advantages, returns).torch()

    def improve(batch, advantages, returns):
        log_probs = actor(batch["obs"]).log_softmax(1).gather(1, batch["action"][:, None])[:, 0]
        ratio = (log_probs - batch["log_prob"]).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = (critic(batch["obs"])[:, 0] - returns).square().mean() - gain.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with contextlib.ExitStack() as stack:
        publishers = [stack.enter_context(table.writer("learner")) for table in policy_queues]
        for done in range(1, rollouts + 1):
            for publisher in publishers:
                publisher.add(cartpole.export(actor))
            rollout = next_rollout()
            for _ in range(EPOCHS):
                for minibatch in rollout.minibatches(MINIBATCH, rng):
                    improve(*minibatch)
            due = done % TEST_PERIOD == 0 or done == rollouts
            if due and checkpoints.is_solved(cartpole.export(actor), queue.stats()["sampled"]):
                break
    checkpoints.report()


def main():
    arguments = cartpole.parse_arguments(__doc__, steps=150_000)
    workers = range(cartpole.ACTORS)
    with cartpole.scratch_tables(arguments.address, "ppo") as create_table:
        queue = create_table("steps", cartpole.ACTORS * ROLLOUT, selector=replaysvc.Fifo())
        policy_queues = [create_table(f"policy-{worker}", 1, selector=replaysvc.Fifo()) for worker in workers]
        actors = [(queue, policy_queues[worker], worker, arguments.seed) for worker in workers]
        with cartpole.actor_processes(act, actors):
            learn(queue, policy_queues, arguments.seed, arguments.steps)


if __name__ == "__main__":
    main()
