"""SuperSuit's frame_stack shows a returning id the frames of its previous life.

A timeline's observations say which life they belong to, so the leak can be read off directly.
`marl.Net(frames=3)` stacks frames per life instead.
"""

import supersuit

from marl.testing import Timeline

FRAMES = 3
LIFE = 2  # An observation is [tag, style, life, tick, last action].

timeline = Timeline("b is born at 2, a dies at 3, a returns at 5")
env = supersuit.frame_stack_v2(timeline.parallel_env(), FRAMES)

env.reset(seed=0)
leaks = 0
while env.agents:
    before = set(env.agents)
    obs, _, _, _, infos = env.step(dict.fromkeys(env.agents, 0))
    for agent in set(env.agents) - before:
        life, tick = infos[agent]["life"], infos[agent]["tick"]
        lives = [int(frame[LIFE]) for frame in obs[agent].reshape(FRAMES, -1) if frame.any()]
        if set(lives) != {life}:
            leaks += 1
            print(
                f"tick {tick}: {agent} starts life {life}, but its frames come from lives {lives}"
            )
print(f"Leaks found: {leaks}")
