"""Hold your own rollout code to every churn scenario: pytest examples/test_own_collector.py

Installing marl adds the `churn_scenario` fixture to pytest. To see a failure, delete a `deepcopy`
below, or the line that ends agents who left without a flag.
"""

from copy import deepcopy

import numpy as np

from marl.testing import assert_transitions


def choose(space, obs, info):
    mask = obs["action_mask"] if isinstance(obs, dict) else info.get("action_mask")
    return space.sample(mask) if mask is not None and np.any(mask) else space.sample()


def collect_episode(env, seed):
    """A row stays open, collecting rewards, until its agent must act again or ends."""
    rows, open_rows, dead = [], {}, set()
    obs, infos = env.reset(seed=seed)
    while set(env.agents) - dead:
        actions = {}
        for agent in env.agents:
            space = env.action_space(agent)
            if agent in dead:
                actions[agent] = space.sample()
            elif agent in obs:
                actions[agent] = action = choose(space, obs[agent], infos.get(agent, {}))
                seen = deepcopy(obs[agent])
                open_rows[agent] = {"agent": agent, "obs": seen, "action": action, "reward": 0.0}

        obs, rewards, terminations, truncations, infos = env.step(actions)
        dead = {agent for agent in terminations if terminations[agent] or truncations[agent]}
        dead |= open_rows.keys() - set(env.agents)
        for agent, row in list(open_rows.items()):
            row["reward"] += rewards.get(agent, 0.0)
            if agent in dead or agent in obs:
                row["next_obs"] = deepcopy(obs.get(agent, row["obs"]))
                row["terminated"] = terminations.get(agent, False)
                row["truncated"] = agent in dead and not row["terminated"]
                rows.append(open_rows.pop(agent))
    return rows


def test_my_collector(churn_scenario):
    env = churn_scenario.parallel_env()
    rows = collect_episode(env, seed=0) + collect_episode(env, seed=1)
    assert_transitions(rows, churn_scenario)
