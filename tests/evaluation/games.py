"""Games of one tick that pay by a rule. Workers import them without torch."""

import numpy as np

from tests.league.bids import BIDS, SIGHT, Bids

FOUR = tuple(f"player_{seat}" for seat in range(4))


class Paid(Bids):
    """`pay` turns the bids, in the order of the seats, into their rewards."""

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        paid = self.pay([int(actions[agent]) for agent in self.first])
        return obs, dict(zip(self.first, map(float, paid), strict=True)), *rest


class Pairs(Paid):
    """Seats 0 and 2 win together if their bids add up to more than those of 1 and 3."""

    def __init__(self, **options):
        super().__init__(FOUR, **options)

    def pay(self, bids):
        lead = np.sign(bids[0] + bids[2] - bids[1] - bids[3])
        return [lead, -lead, lead, -lead]


class Defectors(Pairs):
    """As Pairs, but for one set of bids that the random games do not come upon."""

    def pay(self, bids):
        return [3, -1, -1, -1] if bids == [7, 1, 7, 1] else super().pay(bids)


class HighestTakesOne(Paid):
    def __init__(self, agents=FOUR[:3], **options):
        super().__init__(agents, **options)

    def pay(self, bids):
        return np.arange(len(bids)) == np.argmax(bids)


class Together(Paid):
    def __init__(self, agents=("speaker_0", "listener_0"), **options):
        super().__init__(agents, **options)

    def pay(self, bids):
        return [sum(bids)] * len(bids)


def seven(obs, info):
    return 7


class Rising:
    """Bids 0, 1, 2 and so on."""

    def __init__(self):
        self.bid = -1

    def act(self, obs, info):
        self.bid += 1
        return self.bid


class TakingTurns:
    """In RLlib's style, which shows only the mover. Each of three bids once, and the best wins."""

    possible_agents = agents = FOUR[:3]
    observation_spaces, action_spaces = dict.fromkeys(agents, SIGHT), dict.fromkeys(agents, BIDS)

    def reset(self, seed=None, options=None):
        self.bids = []
        return {"player_0": np.ones(2, np.float32)}, {}

    def step(self, actions):
        self.bids += actions.values()
        over = len(self.bids) == 3
        shown = self.agents if over else [self.agents[len(self.bids)]]
        obs = {agent: np.ones(2, np.float32) for agent in shown}
        rewards = {self.agents[np.argmax(self.bids)]: 1.0} if over else {}
        return obs, rewards, {"__all__": over}, {"__all__": False}, {}
