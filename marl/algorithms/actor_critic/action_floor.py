"""Keeps an action in use until the network has had time to learn when it pays.

With many actions and a wide observation, a network learns that an action is bad on average long
before it learns where it is good: an attack, say, that costs something and rarely hits. Once the
action is never tried, that is final. An entropy bonus cannot help, as its pull fades with the
action's probability. A bonus for rarity does, and the policy earns it most cheaply by taking the
action where it does the least harm, which is where it works.
"""

import math

import numpy as np

from marl.data.batch import Array, Batch
from marl.policies.distribution import full_mask
from marl.policies.inputs import mask_of
from marl.policies.legal_actions import LISTED
from marl.policies.normaliser import AllReduce
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork
from marl.worlds.codecs import ActionCodec

_FEWEST_ACTIONS = 12
_FEWEST_INPUTS = 96
_STIFFNESS = 3.0
"""The bonus, in standard deviations of the advantage, for being e times rarer than the floor."""


def needs_floor(policy: Policy) -> bool:
    codec = policy.spaces.action
    many = codec.discrete and codec.mask_width >= _FEWEST_ACTIONS
    if isinstance(policy.network, StandardNetwork):
        return many and policy.network.encoder.width >= _FEWEST_INPUTS
    sizes = [math.prod(shape) for name, shape in policy.layout.shapes().items() if name != "mask"]
    return many and sum(sizes) >= _FEWEST_INPUTS


def rarity_bonus(batch: Batch, codec: ActionCodec, floor: float, all_reduce: AllReduce) -> Array:
    """Per row, for an action taken less often than `floor` times its share under random play."""
    actions, legal = batch["action"], full_mask(mask_of(batch), len(batch), codec)
    share = 1 / legal.sum(axis=1)
    if LISTED in batch:
        listed = batch[LISTED]
        actions = listed[np.arange(len(batch)), actions]
        by_chance = np.bincount(listed[legal], share.repeat(legal.sum(axis=1)), codec.mask_width)
    else:
        by_chance = np.einsum("r,ra->a", share, legal)  # `@` would copy it as floats.
    taken = np.bincount(actions, minlength=codec.mask_width)
    taken, expected = all_reduce(np.stack([taken, by_chance]))
    bonus: Array = _STIFFNESS * np.log(np.maximum(floor * expected[actions] / taken[actions], 1))
    return bonus
