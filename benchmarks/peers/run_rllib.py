"""RLlib's multi-agent PPO on its current API stack, with Ray kept to this machine."""

import os
from pathlib import Path

import torch
import workloads as shared
from trial import Trial


def start_ray(folder):
    """Ray reads these settings as it is imported, so that happens only here and later."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # Use loopback, and do not find the node's address by a route to a public DNS server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        HOME=folder,
        # A cold start on a slow machine outlasts the default limits.
        RAY_agent_register_timeout_ms="200000",
        RAY_worker_register_timeout_seconds="200",
    )
    # Even with usage stats and the dashboard off, Ray asks three clouds' metadata services where
    # it runs, unless its cluster config says so.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    import ray

    # A stated number of TPUs turns off their detection, which can ask such a service too.
    resources = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}}
    ray.init("local", include_dashboard=False, _temp_dir=folder, **resources)


def rllib_env(trial):
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Adapter(MultiAgentEnv):
        """RLlib's ParallelPettingZooEnv, but for any ids, and for episodes in which some agents
        are terminated and the others truncated."""

        def __init__(self):
            self._env = trial.make_env()
            self.agents = list(self._env.agents)
            super().__init__()

        def get_observation_space(self, agent):
            return self._env.observation_space(agent)

        def get_action_space(self, agent):
            return self._env.action_space(agent)

        def reset(self, *, seed=None, options=None):
            return self._env.reset(seed=seed, options=options)

        def step(self, actions):
            observations, rewards, terminated, truncated, infos = self._env.step(actions)
            over = not self._env.agents
            terminated["__all__"] = over and not any(truncated.values())
            truncated["__all__"] = over and not terminated["__all__"]
            return observations, rewards, terminated, truncated, infos

    return Adapter()


def build(trial):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.tune import register_env

    register_env("metered", lambda _: rllib_env(trial))
    workers = trial.config["workers"]
    network = DefaultModelConfig(
        fcnet_hiddens=list(shared.HIDDEN), fcnet_activation="tanh", vf_share_layers=False
    )
    config = (
        PPOConfig()
        # Discrete actions need no normalising, and RLlib's would fail on an id it has not seen.
        .environment("metered", disable_env_checking=True, normalize_actions=False)
        .env_runners(
            num_env_runners=workers,
            num_envs_per_env_runner=trial.config["num_envs"] // max(workers, 1),
        )
        .fault_tolerance(restart_failed_env_runners=False)
        .multi_agent(
            policies={"shared"},
            policy_mapping_fn=lambda *_, **__: "shared",
            count_steps_by="agent_steps",
        )
        .rl_module(model_config=network)
        .training(
            train_batch_size_per_learner=shared.BATCH,
            minibatch_size=shared.MINIBATCH,
            num_epochs=shared.EPOCHS,
            lr=shared.LR,
            gamma=shared.GAMMA,
            lambda_=shared.LAMBDA,
            clip_param=shared.CLIP,
            entropy_coeff=shared.ENTROPY_WEIGHT,
            vf_loss_coeff=shared.VALUE_WEIGHT,
            vf_clip_param=1e9,
            use_kl_loss=False,
            grad_clip=shared.MAX_GRAD_NORM,
        )
        .debugging(seed=trial.seed, log_sys_usage=False)
    )
    if trial.workload == "churn-fresh":
        # RLlib's count of agent steps turns to NaN once an id is gone, so count ticks instead.
        # Minibatches still count decisions, which its validation does not expect.
        config.multi_agent(count_steps_by="env_steps").experimental(_validate_config=False)
        config.training(train_batch_size_per_learner=shared.BATCH // len(trial.make_env().agents))
    if trial.standardise:
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True))
    return config.build_algo()


def main(trial):
    start_ray(trial.folder)
    algorithm = build(trial)
    torch.set_num_threads(trial.config["threads"])
    while True:
        algorithm.train()
        trial.note_update()


if __name__ == "__main__":
    main(Trial.given())
