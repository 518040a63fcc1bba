"""One seeded episode of random play, and what must be the same when it is played again."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from marl.testing.findings import Oddity
from marl.testing.random_play import RandomPlay
from marl.testing.subject import EnvCopy, Frame
from marl.testing.values import fingerprint

SEEDS = 2**31
_COMPARED = ("observation", "reward", "flag")


def play(run: EnvCopy, seed: int, ticks: int) -> Iterator[list[Oddity]]:
    """Stops after the reset and each step, with the masks that could not be used."""
    random_play = RandomPlay(seed, run.samples.setdefault(seed, []))
    run.reset(seed)
    for tick in range(ticks + 1):
        frame, actions = run.frame, {}
        bad_masks: list[Oddity] = []
        for agent in frame.wanted if frame.running else ():
            space = run.spaces[agent][1]
            mask = frame.mask(agent)
            try:
                actions[agent] = random_play.action(agent, space, mask)
            except ValueError as error:
                bad_masks.append(Oddity("bad-mask", agent, f"The action mask {error}."))
                actions[agent] = random_play.action(agent, space)
        yield bad_masks
        if not frame.running or tick == ticks:
            return
        run.step(actions)


class Trace(NamedTuple):
    """What one tick must repeat: for each agent, fingerprints of what `_COMPARED` names."""

    agents: list[Hashable]
    values: list[tuple[str, str, str | None]]

    @classmethod
    def of(cls, frame: Frame) -> "Trace":
        agents = [*frame.living, *frame.flagged]
        parts = (frame.obs, frame.rewards)
        prints = ([fingerprint(part.get(agent)) for agent in agents] for part in parts)
        return cls(agents, list(zip(*prints, map(frame.flagged.get, agents), strict=True)))

    def difference(self, again: "Trace") -> tuple[Hashable, str] | None:
        """The agent, and what differs about it. That is "id" only if nothing else differs."""
        if len(again.agents) != len(self.agents):
            return None, "number of agents"
        for agent, old, new in zip(self.agents, self.values, again.values, strict=True):
            for what, before, after in zip(_COMPARED, old, new, strict=True):
                if before != after:
                    return agent, what
        pairs = zip(self.agents, again.agents, strict=True)
        return next(((agent, "id") for agent, new_id in pairs if agent != new_id), None)
