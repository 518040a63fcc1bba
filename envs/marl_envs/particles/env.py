"""The five envs: their arguments, bodies and spaces. docs/envs/twins.md lists the arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Final

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from marl_envs.fixed_agents import FixedAgentsEnv
from marl_envs.inputs import Arrays, check_range
from marl_envs.native import Indices, Kind
from marl_envs.particles import arrays
from marl_envs.particles.arrays import MOVES, SPEAKS, THRUST, Rules, Sight, new_worlds
from marl_envs.particles.episode import advance, start
from marl_envs.particles.senses import observation_size
from marl_envs.settings import MAX_CYCLES, finite, fraction, refuse_if_set, switch, whole
from marl_envs.ticks import Orders

MAX_BODIES: Final = 1_000
"""Of each sort."""
Body = tuple[float, bool, float, float, bool]


def _agent(
    radius: float,
    *,
    solid: bool = False,
    thrust: float = 5.0,
    top_speed: float = np.inf,
    speaks: bool = False,
) -> Body:
    return radius, solid, thrust, top_speed, speaks


def _landmark(radius: float, *, solid: bool = False) -> Body:
    return _agent(radius, solid=solid, thrust=0.0)


def _sight(agents: int | None, landmarks: int | None, radius: float | None, mode: str) -> Sight:
    if mode not in ("compact", "masked"):
        raise ValueError(f"knn_mode must be 'compact' or 'masked', not {mode!r}")
    if radius is not None and finite("radius", radius) <= 0:
        raise ValueError(f"radius must be more than 0, or None, not {radius!r}")
    return Sight(
        0 if agents is None else whole("num_agent_neighbors", agents, 1, MAX_BODIES),
        0 if landmarks is None else whole("num_landmark_neighbors", landmarks, 1, MAX_BODIES),
        np.inf if radius is None else float(radius),
        mode == "masked",
    )


def _unbounded(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


class _Particles(FixedAgentsEnv):
    render_modes = ("rgb_array",)
    _scenario: ClassVar[int]

    def __init__(
        self,
        agents: Mapping[str, Sequence[Body]],
        landmarks: Sequence[Body],
        max_cycles: int,
        continuous_actions: bool,
        dynamic_rescaling: bool,
        *,
        words: int = 0,
        local_ratio: float = 0.0,
        terminate_on_success: bool = False,
        sight: Sight = Sight(),  # noqa: B008 (a tuple)
        **unsupported: bool,
    ) -> None:
        refuse_if_set(f"mpe2's {self.name}", **unsupported)
        counts = [len(bodies) for bodies in agents.values()]
        rules = self._rules = Rules(
            scenario=self._scenario,
            bodies=np.array([body for sort in (*agents.values(), landmarks) for body in sort]),
            agents=sum(counts),
            adversaries=len(agents.get("adversary", ())),
            words=words,
            continuous=switch("continuous_actions", continuous_actions),
            max_cycles=whole("max_cycles", max_cycles, 1, MAX_CYCLES),
            local_ratio=fraction("local_ratio", local_ratio),
            ends_on_success=switch("terminate_on_success", terminate_on_success),
            sight=sight,
        )
        self._zooms = switch("dynamic_rescaling", dynamic_rescaling)
        kinds = [self._kind(name, sum(counts[:index])) for index, name in enumerate(agents)]
        super().__init__(kinds, counts)
        sizes = (observation_size(rules, agent) for agent in range(rules.agents))
        self.state_space = _unbounded(sum(sizes))

    def _kind(self, name: str, agent: int) -> Kind:
        rules = self._rules
        moves = MOVES if rules.bodies[agent, THRUST] else 0
        words = rules.words if rules.bodies[agent, SPEAKS] else 0
        actions: spaces.Space[Any]
        if rules.continuous:
            actions = spaces.Box(0, 1, (moves + words,), np.float32)
        else:
            actions = spaces.Discrete(max(moves, 1) * max(words, 1))
        return Kind(name, _unbounded(observation_size(rules, agent)), actions)

    def allocate(self, num_worlds: int) -> None:
        super().allocate(num_worlds)
        self._state = new_worlds(self._rules, num_worlds)

    def reset(self, worlds: Indices, seeds: Indices) -> None:
        chosen, seeds = self._checks.reset(worlds, seeds)
        start(self._rules, self._state, self._outputs, chosen, seeds)

    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        worlds = self._checks.step(worlds, orders)
        for order in orders:
            values = slice(order.action.shape[1]) if self._rules.continuous else 0
            self._state.action[order.world, order.slot, values] = order.action
        advance(self._rules, self._state, self._outputs, worlds)

    def _check_state(self, state: Arrays) -> None:
        check_range(
            "A goal", state["goal"], 0, max(len(self._rules.bodies) - self._rules.agents, 1)
        )

    def state(self, world: int) -> NDArray[np.float32]:
        """The agents' observations, end to end."""
        state: NDArray[np.float32] = self._outputs.obs[world].copy()
        return state

    def render(self, world: int) -> NDArray[np.uint8]:
        from marl_envs.particles.picture import draw  # keeps pillow out of training runs

        return draw(self._rules, self._state, world, self.possible_agents, self._zooms)


class Spread(_Particles):
    """N agents cover N landmarks, and are fined for bumping into each other."""

    name = "simple_spread_v4"
    _scenario = arrays.SPREAD

    def __init__(
        self,
        *,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        dynamic_rescaling: bool = True,
        benchmark_data: bool = False,
        curriculum: bool = False,
        terminate_on_success: bool = False,
        num_agent_neighbors: int | None = None,
        num_landmark_neighbors: int | None = None,
        radius: float | None = None,
        knn_mode: str = "compact",
    ) -> None:
        count = whole("N", N, 1, MAX_BODIES)
        super().__init__(
            {"agent": [_agent(0.15, solid=True)] * count},
            [_landmark(0.05)] * count,
            max_cycles,
            continuous_actions,
            dynamic_rescaling,
            local_ratio=local_ratio,
            terminate_on_success=terminate_on_success,
            sight=_sight(num_agent_neighbors, num_landmark_neighbors, radius, knn_mode),
            benchmark_data=benchmark_data,
            curriculum=curriculum,
        )


class Tag(_Particles):
    """Slow adversaries chase fast prey round obstacles."""

    name = "simple_tag_v4"
    _scenario = arrays.TAG

    def __init__(
        self,
        *,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        dynamic_rescaling: bool = True,
        benchmark_data: bool = False,
        curriculum: bool = False,
        terminate_on_success: bool = False,
        num_agent_neighbors: int | None = None,
        num_landmark_neighbors: int | None = None,
        radius: float | None = None,
        knn_mode: str = "compact",
    ) -> None:
        adversary = _agent(0.075, solid=True, thrust=3.0, top_speed=1.0)
        prey = _agent(0.05, solid=True, thrust=4.0, top_speed=1.3)
        super().__init__(
            {
                "adversary": [adversary] * whole("num_adversaries", num_adversaries, 1, MAX_BODIES),
                "agent": [prey] * whole("num_good", num_good, 1, MAX_BODIES),
            },
            [_landmark(0.2, solid=True)] * whole("num_obstacles", num_obstacles, 0, MAX_BODIES),
            max_cycles,
            continuous_actions,
            dynamic_rescaling,
            terminate_on_success=terminate_on_success,
            sight=_sight(num_agent_neighbors, num_landmark_neighbors, radius, knn_mode),
            benchmark_data=benchmark_data,
            curriculum=curriculum,
        )


class Adversary(_Particles):
    """N agents know which of N landmarks is the goal, and hide it from an adversary."""

    name = "simple_adversary_v3"
    _scenario = arrays.ADVERSARY

    def __init__(
        self,
        *,
        N: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        dynamic_rescaling: bool = True,
        benchmark_data: bool = False,
        num_agent_neighbors: int | None = None,
        num_landmark_neighbors: int | None = None,
        radius: float | None = None,
        knn_mode: str = "compact",
    ) -> None:
        count = whole("N", N, 1, MAX_BODIES)
        super().__init__(
            {"adversary": [_agent(0.15)], "agent": [_agent(0.15)] * count},
            [_landmark(0.08)] * count,
            max_cycles,
            continuous_actions,
            dynamic_rescaling,
            sight=_sight(num_agent_neighbors, num_landmark_neighbors, radius, knn_mode),
            benchmark_data=benchmark_data,
        )


class SpeakerListener(_Particles):
    """A speaker, who cannot move, tells a listener which of three landmarks to go to."""

    name = "simple_speaker_listener_v4"
    _scenario = arrays.SPEAKER_LISTENER

    def __init__(
        self,
        *,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        dynamic_rescaling: bool = True,
        benchmark_data: bool = False,
    ) -> None:
        super().__init__(
            {"speaker": [_agent(0.075, thrust=0.0, speaks=True)], "listener": [_agent(0.075)]},
            [_landmark(0.04)] * 3,
            max_cycles,
            continuous_actions,
            dynamic_rescaling,
            words=3,
            benchmark_data=benchmark_data,
        )


class Reference(_Particles):
    """Each of two agents knows which landmark the other should go to, and can say so."""

    name = "simple_reference_v3"
    _scenario = arrays.REFERENCE

    def __init__(
        self,
        *,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        dynamic_rescaling: bool = True,
        benchmark_data: bool = False,
    ) -> None:
        super().__init__(
            {"agent": [_agent(0.05, speaks=True)] * 2},
            [_landmark(0.05)] * 3,
            max_cycles,
            continuous_actions,
            dynamic_rescaling,
            words=10,
            local_ratio=local_ratio,
            benchmark_data=benchmark_data,
        )
