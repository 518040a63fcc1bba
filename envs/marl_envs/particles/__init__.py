"""Compiled twins of five of mpe2's particle envs."""

from marl_envs.particles.env import Adversary, Reference, SpeakerListener, Spread, Tag

__all__ = ["Adversary", "Reference", "SpeakerListener", "Spread", "Tag"]
