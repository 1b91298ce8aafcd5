"""A training run of Stable-Baselines3 that can be paused, so that two runs can take turns."""

import threading
import time
from queue import SimpleQueue
from typing import Any

import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.evaluation import evaluate_policy

# Near those of RL Baselines3 Zoo, with which both tasks are learned in a few minutes.
_TASKS: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "DQN": (
        DQN,
        "CartPole-v1",
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "SAC": (SAC, "Pendulum-v1", {"learning_rate": 1e-3}),
}
_TURN_SECONDS = 0.5


class Run:
    """With their buffer, or with a directory ours."""

    def __init__(self, algorithm: str, steps: int, seed: int, directory: str | None) -> None:
        torch.set_num_threads(1)
        made, task, options = _TASKS[algorithm]
        if directory:
            import replaysvc.sb3

            ours = {"replay_buffer_class": replaysvc.sb3.ReplayBuffer}
            options = options | ours | {"replay_buffer_kwargs": {"directory": directory}}
        self._model = made("MlpPolicy", task, seed=seed, **options)
        self._go, self._paused = threading.Semaphore(0), SimpleQueue[bool]()
        self._seconds = self._began = 0.0
        threading.Thread(target=self._learn, args=(steps,), daemon=True).start()

    def _learn(self, steps: int) -> None:
        self._resume()
        self._model.learn(steps, self._after_step)
        self._pause(going_on=False)

    def _after_step(self, *_: object) -> bool:
        if time.perf_counter() - self._began > _TURN_SECONDS:
            self._pause(going_on=True)
            self._resume()
        return True

    def _pause(self, *, going_on: bool) -> None:
        self._seconds += time.perf_counter() - self._began
        self._paused.put(going_on)

    def _resume(self) -> None:
        self._go.acquire()
        self._began = time.perf_counter()

    def turn(self) -> bool:
        """Whether it needs another."""
        self._go.release()
        return self._paused.get()

    def result(self) -> dict[str, float]:
        mean, _ = evaluate_policy(self._model, self._model.get_env(), 20)
        return {"seconds": self._seconds, "return": float(mean)}
