"""Step an env with deaths and reinforcements through SuperSuit's vector env.

Run with `python examples/fixed_slots.py`. It needs `pip install supersuit`.
"""

import numpy as np
import pettingzoo
import supersuit

from marl_envs import FixedSlots

env = FixedSlots(pettingzoo.make("parallel", "churn/skirmish-v0", units=6), slots=16)
vector = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 4)

rng = np.random.default_rng(0)
obs, infos = vector.reset(seed=0)
life_return = np.zeros(vector.num_envs)
returns, useful_rows, ticks = [], 0, 200
for _ in range(ticks):
    acts = np.array([info["acts"] for info in infos])  # Only these rows belong in a loss.
    useful_rows += acts.sum()
    actions = rng.integers(vector.action_space.n, size=vector.num_envs)
    obs, rewards, _, _, infos = vector.step(actions)

    # A slot outlasts its agents, so returns and recurrent state end with the life instead.
    life_return += rewards
    ended = np.array([info["ended"] is not None for info in infos])
    returns += life_return[ended].tolist()
    life_return[ended] = 0
vector.close()

print(f"{len(returns)} lives passed through {vector.num_envs} slots")
print(f"mean return per life: {np.mean(returns):.2f}")
print(f"rows that held a decision: {useful_rows / (ticks * vector.num_envs):.0%}")
