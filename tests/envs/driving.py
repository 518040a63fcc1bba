"""Drives native envs for the tests."""

import numpy as np

from marl_envs import ACTS, Orders, make_native

SKIRMISH, ECOSYSTEM = "churn/skirmish-v0", "churn/ecosystem-v0"
FRONTIER = "churn/frontier-v0"


def started(env_id, seeds, **settings):
    env = make_native(env_id, **settings)
    env.allocate(len(seeds))
    env.reset(np.arange(len(seeds)), np.array(seeds))
    return env


def entries(tick, world):
    """{(team, number): (flags, reward, observation, mask)} of one world, comparable with ==."""
    return {
        (int(group.team[at]), int(group.number[at])): (
            int(group.flags[at]),
            float(group.reward[at]),
            group.obs[at].tobytes(),
            group.mask[at].tobytes(),
        )
        for group in tick.groups
        for at in np.flatnonzero(group.world == world)
    }


def scramble(obs, mask):
    """Legal actions [entries] that look random, but depend only on what each agent sees."""
    if mask.ndim == 3:
        flat = obs.view(np.float32).reshape(len(obs), obs.itemsize // 4)
        pairs = scramble(flat, mask.reshape(len(mask), mask.shape[1] * mask.shape[2]))
        return np.stack(np.divmod(pairs, mask.shape[2]), axis=1)
    key = obs.view(np.uint32).astype(np.int64) % 1009 @ np.arange(1, obs.shape[1] + 1)
    rank = key % 997 % mask.sum(axis=1)
    return (mask.cumsum(axis=1) > rank[:, None]).argmax(axis=1)


def orders_for(tick, choose=scramble):
    orders = []
    for group in tick.groups:
        acts = group.flags & ACTS != 0
        action = choose(group.obs[acts], group.mask[acts])
        world, slot = group.world[acts], group.slot[acts]
        orders.append(Orders(kind=group.kind, world=world, slot=slot, action=action))
    return orders


def run(env, worlds, choose=scramble):
    """Yields the current tick and each later one, until all these worlds are done."""
    worlds = np.array(worlds)
    while len(worlds):
        tick = env.observe(worlds)
        yield tick
        worlds = np.setdiff1d(worlds, tick.done)
        env.step(worlds, orders_for(tick, choose))


def as_chooser(bot):
    def choose(obs, mask):
        rows = zip(obs, mask.astype(np.int8), strict=True)
        actions = np.array([bot(seen, {"action_mask": legal}) for seen, legal in rows], np.int64)
        parts = actions.reshape(len(mask), mask.ndim - 1)
        assert mask[np.arange(len(mask)), *parts.T].all(), "a bot broke its mask"
        return parts if mask.ndim == 3 else actions

    return choose


def random_chooser(seed):
    rng = np.random.default_rng(seed)
    return lambda obs, mask: (rng.random(mask.shape) * mask).argmax(axis=1)
