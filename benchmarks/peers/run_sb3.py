"""Stable-Baselines3 through SuperSuit's vector env."""

import math

import numpy as np
import supersuit
import torch
import workloads as shared
from pettingzoo.utils.wrappers import BaseParallelWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize
from trial import Trial


class Padded(BaseParallelWrapper):
    """Shows the dead as zeros, since SuperSuit's vector env needs every agent at every tick.

    SuperSuit's own `black_death_v3` is slower, hides deaths from the learner, and steps an env
    once more after its episode has ended.
    """

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        self._blanks = dict.fromkeys(self.agents, np.zeros_like(self.observation_space(None).low))
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self.env.step(
            {agent: actions[agent] for agent in self.env.agents}
        )
        terminated = dict.fromkeys(self.agents, not self.env.agents) | terminated
        truncated = dict.fromkeys(self.agents, False) | truncated
        infos = {agent: {} for agent in self.agents}
        return self._blanks | observations, rewards, terminated, truncated, infos


class NoteUpdates(BaseCallback):
    def __init__(self, trial):
        super().__init__()
        self._trial = trial

    def _on_rollout_start(self):
        if self.model.num_timesteps:
            self._trial.note_update()

    def _on_step(self):
        return True


def main(trial):
    config, env = trial.config, trial.make_env()
    if trial.workload != "spread":
        env = Padded(env)
    envs = supersuit.concat_vec_envs_v1(
        supersuit.pettingzoo_env_to_vec_env_v1(env),
        config["num_envs"],
        num_cpus=config["workers"],
        base_class="stable_baselines3",
    )
    if trial.learning:
        # marl scales its value targets, and this is SB3's counterpart.
        envs = VecNormalize(envs, norm_obs=trial.standardise, gamma=shared.GAMMA)
    torch.set_num_threads(config["threads"])
    set_random_seed(trial.seed)
    # A rollout is whole ticks. Equal minibatches spare SB3 a tiny extra one.
    ticks = round(shared.BATCH / envs.num_envs)
    layers = list(shared.HIDDEN)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=ticks,
        batch_size=math.ceil(ticks * envs.num_envs * shared.MINIBATCH / shared.BATCH),
        n_epochs=shared.EPOCHS,
        learning_rate=shared.LR,
        gamma=shared.GAMMA,
        gae_lambda=shared.LAMBDA,
        clip_range=shared.CLIP,
        ent_coef=shared.ENTROPY_WEIGHT,
        vf_coef=shared.VALUE_WEIGHT,
        max_grad_norm=shared.MAX_GRAD_NORM,
        policy_kwargs={"net_arch": {"pi": layers, "vf": layers}, "activation_fn": torch.nn.Tanh},
        device="cpu",
    )
    model.learn(10**12, NoteUpdates(trial), log_interval=None)


if __name__ == "__main__":
    main(Trial.given())
