"""PettingZoo's generated_agents_parallel_v0, which never ends and keeps inventing spaces.

python benchmarks/endless.py
"""

import math
import resource

import marl

with marl.Trainer("pettingzoo.test.example_envs.generated_agents_parallel_v0") as trainer:
    metrics = trainer.train(200_000)
if not all(map(math.isfinite, metrics.values())):
    raise SystemExit("a metric is not finite")
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(
    f"{trainer.steps:,} decisions by {len(trainer.policies)} policies in "
    f"{metrics['seconds']:.0f} s, with a peak of {megabytes:.0f} MB"
)
