"""Algorithms with no setting left open, for tests that must not follow the default recipes.

With `num_envs` and a net like PLAIN too, a run needs no survey of its env, and starts sooner.
"""

import marl

PLAIN = marl.Net(hidden=(64, 64), normalise="auto")
_ACTOR_CRITIC = {"gamma": 0.97, "critic": "local", "own_credit": 0.0, "critic_warmup": 0}
_PPO = {
    "batch_size": 2048,
    "lr": 1e-3,
    "optimiser": "adam",
    "momentum": 0.9,
    "epochs": 4,
    "gae_lambda": 0.9,
    "advantage_scale": "batch",
    "entropy_coef": 0.04,
    "kl_coef": 0.0,
    "reference_every": 200_000,
    "average_reference": False,
    "barrier_coef": 0.0,
}
_KLENT = {
    "batch_size": 4096,
    "minibatch_size": 256,
    "gamma": 1.0,
    "td_lambda": 0.6,
    "lr": 3e-3,
    "optimiser": "adam",
    "entropy_coef": 0.25,
    "kl_coef": 0.1,
    "opening_moves": 0,
}
_TEAM_Q = {"lr": 2e-3, "exploration": marl.EpsilonGreedy(marl.Linear(1.0, 0.3, 250_000))}


def ppo(**settings):
    return marl.PPO(**_ACTOR_CRITIC | _PPO | settings)


def a2c(**settings):
    return marl.A2C(**_ACTOR_CRITIC | settings)


def klent(**settings):
    return marl.KLENT(**_KLENT | settings)


def dqn(**settings):
    exploration = marl.EpsilonGreedy(marl.Linear(1.0, 0.05, 50_000))
    named = {"lr": marl.Linear(2e-3, 2e-4, 60_000), "exploration": exploration}
    return marl.DQN(**named | settings)


def qmix(**settings):
    return marl.QMIX(**_TEAM_Q | settings)


def vdn(**settings):
    return marl.VDN(**_TEAM_Q | settings)
