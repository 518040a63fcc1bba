"""Stable-Baselines3's PPO with its own defaults, as a yardstick. It needs stable-baselines3."""

import pettingzoo
import supersuit
from stable_baselines3 import PPO

import marl

SB3_TASKS = ("spread", "thrust")
"""The held-out tasks that it can train on: no turns, no rivals, no memory and fixed agents."""


class SB3Trainer:
    """One policy for all agents, with those members of `marl.Trainer` that the scoreboard uses."""

    def __init__(self, task, seed):
        env = pettingzoo.make("parallel", task.env, **task.env_args)
        envs = supersuit.pettingzoo_env_to_vec_env_v1(env)
        envs = supersuit.concat_vec_envs_v1(envs, 1, base_class="stable_baselines3")
        envs.seed = lambda seed: envs.venv.reset(seed=seed)  # SuperSuit's has no such method.
        self._model = PPO("MlpPolicy", envs, seed=seed, device="cpu")
        greedy = not hasattr(envs.action_space, "n")  # As the judges of Box actions ask.
        self.policies = {
            "agent": marl.Scripted(lambda obs, _: self._model.predict(obs, deterministic=greedy)[0])
        }

    @property
    def steps(self):
        return self._model.num_timesteps

    def train(self, steps):
        self._model.learn(steps, reset_num_timesteps=False)

    def close(self):
        self._model.env.close()
