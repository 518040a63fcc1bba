"""Small collectors of the kind that a user would write. They share no code with marl's own."""

import copy

import numpy as np


def legal_action(space, obs, info, rng):
    mask = obs.get("action_mask") if isinstance(obs, dict) else info.get("action_mask")
    if not hasattr(space, "n"):
        return rng.uniform(-1, 1, space.shape).astype(np.float32)
    options = np.flatnonzero(mask) if mask is not None and np.any(mask) else np.arange(space.n)
    return int(rng.choice(options) + space.start)


class Book:
    """Holds one open row for each agent."""

    def __init__(self, seed):
        self.rows, self.open, self.rng = [], {}, np.random.default_rng(seed)

    def pay(self, rewards):
        for agent, reward in rewards.items():
            if agent in self.open:
                self.open[agent]["reward"] += float(reward)

    def close(self, agent, obs, info, terminated=False, truncated=False):
        if row := self.open.pop(agent, None):
            if obs is None:
                obs, info = row["obs"], row["info"]
            row["next_obs"], row["next_info"] = copy.deepcopy((obs, info))
            flags = {"terminated": terminated, "truncated": truncated and not terminated}
            self.rows.append(row | flags)

    def decide(self, agent, space, obs, info):
        self.close(agent, obs, info)
        action = legal_action(space, obs, info, self.rng)
        row = {"agent": agent, "obs": obs, "info": info, "action": action, "reward": 0.0}
        self.open[agent] = copy.deepcopy(row)
        return action


def play_parallel(env, seed=0):
    book, flagged = Book(seed), set()
    obs, infos = env.reset(seed=seed)
    while set(env.agents) - flagged:
        actions = {}
        for agent in env.agents:
            space = env.action_space(agent)
            if agent in flagged:
                actions[agent] = legal_action(space, None, {}, book.rng)
            elif agent in obs:
                actions[agent] = book.decide(agent, space, obs[agent], infos.get(agent, {}))
        obs, rewards, ends, cuts, infos = env.step(actions)
        book.pay(rewards)
        flagged = {agent for agent in ends if ends[agent] or cuts[agent]}
        for agent in list(book.open):
            if agent in flagged or agent not in env.agents:
                book.close(
                    agent, obs.get(agent), infos.get(agent, {}), ends.get(agent, False), True
                )
    return book.rows


def play_aec(env, seed=0):
    book = Book(seed)
    env.reset(seed=seed)
    for agent in env.agent_iter():
        obs, _, terminated, truncated, info = env.last()
        if terminated or truncated:
            book.close(agent, obs, info, terminated, truncated)
            env.step(None)
            continue
        env.step(book.decide(agent, env.action_space(agent), obs, info))
        book.pay(env.rewards)
        for gone in [other for other in book.open if other not in env.agents]:
            book.close(gone, None, None, truncated=True)
    return book.rows


def play_rllib(env, seed=0):
    book, ends, cuts = Book(seed), {}, {}
    obs, infos = env.reset(seed=seed)
    while not (ends.get("__all__") or cuts.get("__all__")):
        actions = {
            agent: book.decide(agent, env.get_action_space(agent), seen, infos.get(agent, {}))
            for agent, seen in obs.items()
            if not (ends.get(agent) or cuts.get(agent))
        }
        obs, rewards, ends, cuts, infos = env.step(actions)
        book.pay(rewards)
        for agent in list(book.open):
            terminated = ends.get(agent) or (ends["__all__"] and not cuts.get(agent))
            if terminated or cuts.get(agent) or cuts["__all__"]:
                book.close(agent, obs.get(agent), infos.get(agent, {}), terminated, True)
    return book.rows


PLAYERS = {"parallel": play_parallel, "aec": play_aec, "rllib": play_rllib}


def play(timeline, style="parallel", seed=0):
    return PLAYERS[style](getattr(timeline, f"{style}_env")(), seed)
