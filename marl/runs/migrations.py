"""Brings what an earlier release stored up to date, once, as it is read."""

MOVED_CLASSES = {
    "marl.algorithms.evolution:EvolvedPolicy": "marl.algorithms.evolution.learner:EvolvedPolicy",
    "marl.policies.squashed:SquashedPolicy": "marl.algorithms.sac.policy:SquashedPolicy",
}
