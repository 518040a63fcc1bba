"""The policies at work, each bound to an actor under a small number."""

import numbers
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from marl.data.batch import Array
from marl.data.lives import Lives, grown
from marl.data.observations import Observations
from marl.errors import SettingsError
from marl.policies.actor import Actor, BadDecision, check_decisions
from marl.policies.policy import Policy
from marl.sampling.episodes import Episodes
from marl.sampling.rows import RowTable
from marl.sampling.team_log import TeamLog
from marl.settings.base import filled
from marl.settings.exploration import EpsilonGreedy, Ladder
from marl.settings.schedule import Linear
from marl.worlds.spaces import Spaces

AnyPolicy = Policy | Actor
_DECAY_WITHOUT_BUDGET = Linear(1.0, 0.05, 50_000)


def fits(policy: AnyPolicy, spaces: Spaces) -> bool:
    return policy.spaces in (None, spaces)


class Explorer:
    """Gives each life its epsilon, from a random stream per world, episode and tick of birth.

    So no world disturbs the draws of another, and a checkpoint has no state to keep.
    """

    def __init__(self, settings: EpsilonGreedy) -> None:
        self._settings = settings = filled(settings, {"epsilon": _DECAY_WITHOUT_BUDGET})
        self.schedule = settings.epsilon if isinstance(settings.epsilon, Linear) else None
        self._streams: dict[int, tuple[list[int], np.random.Generator, float | None]] = {}

    def at_birth(self, worlds: Array, episodes: Episodes) -> Array | float:
        epsilon = self._settings.epsilon
        if isinstance(epsilon, Linear):
            return epsilon.start
        if isinstance(epsilon, Ladder):
            rung: Array = (worlds + episodes.first_world) / max(episodes.total_worlds - 1, 1)
            return epsilon.low * (epsilon.high / epsilon.low) ** rung
        if isinstance(epsilon, float):
            return epsilon
        return np.array([self._draw(world, episodes) for world in worlds.tolist()])

    def _draw(self, world: int, episodes: Episodes) -> float:
        tick = int(episodes.ticks[world]) if self._settings.per == "life" else 0
        key = [episodes.seed, episodes.first_world + world, int(episodes.number[world]), 1, tick]
        if world not in self._streams or self._streams[world][0] != key:
            self._streams[world] = key, np.random.default_rng(key), None
        _, rng, drawn = self._streams[world]
        if drawn is None or self._settings.per == "life":
            assert callable(self._settings.epsilon)
            drawn = self._settings.epsilon(rng)
            if not isinstance(drawn, numbers.Real) or not 0 <= drawn <= 1:
                raise SettingsError(
                    f"the epsilon function gave {drawn!r}, not a number from 0 to 1"
                )
            self._streams[world] = key, rng, drawn
        return float(drawn)


@dataclass
class LifeCounts:
    """What happened to one controller's agents since the last update."""

    births: float = 0
    lives: float = 0
    """Those that ended. The next three are summed over them."""
    returns: float = 0
    lengths: float = 0
    deaths: float = 0
    agent_ticks: float = 0

    def add(
        self, births: int, lives: int, returns: float, lengths: int, deaths: int, agent_ticks: int
    ) -> None:
        self.births += births
        self.agent_ticks += agent_ticks
        if lives:
            self.lives += lives
            self.returns += returns
            self.lengths += lengths
            self.deaths += deaths


@dataclass(eq=False)
class Controller:
    """One policy playing agents of one pair of spaces."""

    number: int
    name: str | None
    """None for the random play of agents that have no policy."""
    policy: AnyPolicy
    spaces: Spaces
    actor: Actor
    greedy: bool = False
    explorer: Explorer | None = None
    started: int = 0
    """The run's decisions when its learner's clock began. Schedules count from there."""
    rows: RowTable | None = None
    """Only where decisions are collected."""
    keeps_infos: bool = False
    team_log: TeamLog | None = None
    counts: LifeCounts = field(default_factory=LifeCounts)

    def reload(self) -> None:
        """Take up any change to a network's weights, of which an actor may hold a copy."""
        if isinstance(self.policy, Policy):
            self.actor.load(self.number, self.policy)


class ActorTable:
    """Sends each agent that must act to its controller's actor."""

    def __init__(self, seed: int, worlds: int = 1, rank: int = 0, *, greedy: bool = False) -> None:
        self.lives = Lives(worlds, seed + (rank << 64))
        self.rng = np.random.default_rng([seed, rank, 3])
        self.controllers: dict[int, Controller] = {}
        self.recording: list[Controller] = []
        self.exploring: list[Controller] = []
        self.following: list[Controller] = []
        self.need_history = False
        self.records_all = False
        """Whether the controllers that are added from now on all keep their rows and infos."""
        self._greedy = greedy
        self._shared: dict[Hashable, Actor] = {}
        self._explorers: dict[int, tuple[EpsilonGreedy, Explorer]] = {}
        """By the id of the settings, which are kept so that no later ones can get that id."""
        self._leaders = np.zeros(0, np.int64)
        """For each controller, the first that shares its actor."""

    def add(
        self,
        name: str | None,
        policy: AnyPolicy,
        spaces: Spaces,
        *,
        actor: Actor | None = None,
        record: bool = False,
        exploration: EpsilonGreedy | None = None,
        greedy: bool = False,
    ) -> Controller:
        """`actor` decides in place of the policy's own. `greedy` holds for this policy alone."""
        greedy |= self._greedy
        actor = policy.make_actor() if actor is None else actor
        if not isinstance(actor, Actor):
            raise SettingsError(f"make_actor must give {name!r} a marl.Actor, not {actor!r:.100}")
        if actor.sharing_key is not None:
            actor = self._shared.setdefault((actor.sharing_key, greedy), actor)
        number = next(
            free for free in range(len(self.controllers) + 1) if free not in self.controllers
        )
        controller = Controller(number, name, policy, spaces, actor, greedy)
        if exploration is None and isinstance(policy, Policy) and not greedy:
            epsilon = policy.evaluation_epsilon
            controller.explorer = Explorer(EpsilonGreedy(epsilon)) if epsilon else None
        elif exploration is not None:
            if spaces.action.reals:
                raise SettingsError(
                    f"EpsilonGreedy needs discrete actions, but {name!r} has {spaces.action.space}"
                )
            # Shared, so that a per-episode draw is the same for every policy in the world.
            pair = exploration, Explorer(exploration)
            _, controller.explorer = self._explorers.setdefault(id(exploration), pair)
        if record or self.records_all:
            controller.keeps_infos = self.records_all
            info_columns = policy.layout.info_columns if isinstance(policy, Policy) else {}
            controller.rows = RowTable(name or "", spaces, info_columns)
        self.controllers[number] = controller
        actor.load(number, policy)
        self._reindex()
        return controller

    def remove(self, controller: Controller) -> None:
        """Let go of a policy that no living agent uses."""
        del self.controllers[controller.number]
        controller.actor.unload(controller.number)
        self._reindex()

    def _reindex(self) -> None:
        controllers = [self.controllers[number] for number in sorted(self.controllers)]
        self.recording = [controller for controller in controllers if controller.rows is not None]
        self.exploring = [
            controller for controller in controllers if controller.explorer is not None
        ]
        self.following = [
            controller for controller in controllers if controller.actor.follows_lives
        ]
        self.need_history = any(controller.actor.needs_history for controller in controllers)
        self._leaders = grown(self._leaders[:0], max(self.controllers, default=0) + 1)
        first: dict[int, int] = {}
        for controller in controllers:
            # One call may serve several policies only where the actor says so.
            key = (
                controller.number if controller.actor.sharing_key is None else id(controller.actor)
            )
            self._leaders[controller.number] = first.setdefault(key, controller.number)

    def refresh(self) -> None:
        """Take up any change to the weights of policies that are not frozen.

        A league has too many frozen ones to copy each time, and never changes them.
        """
        for controller in self.controllers.values():
            if isinstance(controller.policy, Policy) and controller.policy.trainable:
                controller.reload()

    def act(self, seen: Observations, steps: int = 0) -> Array:
        """Decide for these agents, and fill in the open rows of those that have one."""
        lives, seats = self.lives, seen.seats
        controllers = lives.controller[seats]
        for controller in self.exploring:
            if controller.explorer and controller.explorer.schedule:
                epsilon = controller.explorer.schedule.at(steps - controller.started)
                lives.epsilon[seats[controllers == controller.number]] = epsilon

        leaders = self._leaders[controllers]
        if len(self.controllers) == 1 or not np.count_nonzero(leaders != leaders[0]):
            actions = self._decide(self.controllers[leaders[0]], seen, controllers)
        else:
            actions = np.zeros(len(seats), seen.spaces.action.dtype)
            # In order of appearance, so that how controllers are numbered never changes a draw.
            waiting = np.ones(len(seats), np.bool_)
            while waiting.any():
                leader = self.controllers[leaders[waiting.argmax()]]
                served = leaders == leader.number
                waiting ^= served
                actions[served] = self._decide(leader, seen.pick(served), controllers[served])
        lives.t[seats] += 1
        lives.earned[seats] = 0.0
        return actions

    def _decide(self, leader: Controller, seen: Observations, controllers: Array) -> Array:
        actor, lives = leader.actor, self.lives
        if actor.needs_infos and seen.infos is None:
            raise SettingsError(
                f"the actor of {leader.name!r} reads infos, which nobody asked for; "
                "set needs_infos = True on the algorithm or the policy that made it"
            )
        try:
            decided: Mapping[str, Array] = actor.decide(seen, self.rng, leader.greedy)
            decided = check_decisions(decided, seen) if actor.checked else decided
            for controller in self.recording:
                rows = controller.rows
                if rows and controller.actor is actor and controller.spaces == seen.spaces:
                    seats, columns = seen.seats, dict(decided)
                    if len(self.controllers) > 1:
                        own = (controllers == controller.number).nonzero()[0]
                        seats, columns = seats[own], {name: decided[name][own] for name in decided}
                    if controller.explorer:
                        columns["epsilon"] = lives.epsilon[seats]
                    rows.fill(lives.row[seats], columns)
        except BadDecision as error:
            kind = "script" if hasattr(actor, "run_script") else "actor"
            raise SettingsError(f"an action of the {kind} {leader.name!r} {error}") from None
        return decided["action"]
