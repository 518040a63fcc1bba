"""Train DQN with an epsilon that each world draws once per episode.

Run with `python examples/episode_epsilon.py [STEPS]`.
"""

import sys

import marl

ENV = "churn/skirmish-v0"
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000

# Any function of a numpy Generator will do. This one is log-uniform from 0.01 to 1.
exploration = marl.EpsilonGreedy(lambda rng: 10 ** rng.uniform(-2, 0), per="episode")

algo = marl.DQN(exploration=exploration)
with marl.Trainer(ENV, algo, assign={"*": "main"}, steps=steps) as trainer:
    trainer.train()
print(f"trained for {trainer.steps:,} decisions")

# Every row records its epsilon. Agents die and are born, but only a reset draws a new one.
with marl.Sampler(ENV, trainer.policies, num_envs=2, exploration=exploration) as sampler:
    rows = sampler.collect(4000)["main"]
for world, episode in sorted(set(zip(rows["world"], rows["episode"], strict=True))):
    own = rows[(rows["world"] == world) & (rows["episode"] == episode)]
    (epsilon,) = set(own["epsilon"])
    print(f"world {world}, episode {episode}: {len(set(own['life']))} lives, epsilon {epsilon:.3f}")
