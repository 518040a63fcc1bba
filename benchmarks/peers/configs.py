"""The ways to run each library on two cores, and the one used for each workload.

`--parts sweep` times every candidate, so that CHOSEN can be checked on any machine.
"""

CANDIDATES = {
    "marl": {
        "single": {"num_envs": 16},
        "workers": {"num_envs": 16, "workers": 2},
        "ranks": {"num_envs": 16, "ranks": 2},
        "ranks-wide": {"num_envs": 64, "ranks": 2},
    },
    "sb3": {
        "single": {"num_envs": 8, "workers": 0, "threads": 1},
        "threads": {"num_envs": 8, "workers": 0, "threads": 2},
        "threads-wide": {"num_envs": 32, "workers": 0, "threads": 2},
        "workers": {"num_envs": 8, "workers": 2, "threads": 1},
        "both": {"num_envs": 8, "workers": 2, "threads": 2},
        "both-wide": {"num_envs": 32, "workers": 2, "threads": 2},
    },
    "rllib": {
        "threads": {"num_envs": 8, "workers": 0, "threads": 2},
        "workers": {"num_envs": 8, "workers": 2, "threads": 1},
        "both": {"num_envs": 8, "workers": 2, "threads": 2},
        "both-wide": {"num_envs": 32, "workers": 2, "threads": 2},
    },
}

CHOSEN = {
    "spread": {"marl": "ranks", "sb3": "threads-wide", "rllib": "both-wide"},
    "battle": {"marl": "ranks", "sb3": "threads-wide", "rllib": "both"},
    "battle-unbounded": {"marl": "ranks", "sb3": "threads-wide", "rllib": "both"},
    "churn-fresh": {"marl": "ranks-wide", "sb3": "single", "rllib": "both"},
    "churn-reused": {"marl": "ranks-wide", "sb3": "threads", "rllib": "threads"},
}

# On each one's own port of simple_spread. JAX spreads its work over both cores by itself.
PORTED_CANDIDATES = {
    "jaxmarl": [{"num_envs": n} for n in (16, 64, 128, 256)],
    "marl": [{"num_envs": n, "ranks": ranks} for ranks in (1, 2) for n in (64, 128, 256)],
}
# Two ranks can be the faster, while one starts sooner.
PORTED_CHOSEN = {
    "jaxmarl": [{"num_envs": 64}],
    "marl": [{"num_envs": 128, "ranks": 1}, {"num_envs": 256, "ranks": 2}],
}
