"""The PettingZoo faces of a native env."""

from collections import deque
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, create_empty_array, iterate
from numpy.typing import NDArray
from pettingzoo import AECEnv, ParallelEnv

from marl_envs.native import NativeEnv
from marl_envs.one_world import OneWorld, Report
from marl_envs.window import Window

Infos = dict[str, dict[str, Any]]
_FRAMES_PER_SECOND = 8


def as_pettingzoo(
    native_env: NativeEnv, render_mode: str | None = None
) -> "ParallelFace | AECFace":
    """A ParallelEnv over one world of the env, or an AECEnv if the env is turn-based.

    The face allocates the env, so do not share one env between faces.
    """
    if not isinstance(native_env, NativeEnv):
        raise TypeError(f"as_pettingzoo takes an instance of NativeEnv, not {native_env!r}")
    return (aec_face if native_env.turn_based else ParallelFace)(native_env, render_mode)


def aec_face(native_env: NativeEnv, render_mode: str | None = None) -> "AECFace":
    """An AECEnv over one world. An env may name a subclass of `AECFace` as its `aec_face`."""
    face: type[AECFace] = getattr(native_env, "aec_face", AECFace)
    return face(native_env, render_mode)


class _Face:
    """What both faces share."""

    metadata: dict[str, Any]

    def __init__(self, native: NativeEnv, render_mode: str | None = None) -> None:
        modes = list(dict.fromkeys([*native.render_modes, "human"])) if native.render_modes else []
        if render_mode is not None and render_mode not in modes:
            raise ValueError(f"{native.name} has the render modes {modes}, not {render_mode!r}")
        self.native = native
        self.render_mode = render_mode
        self.metadata = {
            "name": native.name,
            "render_modes": modes,
            "render_fps": _FRAMES_PER_SECOND,
            "is_parallelizable": not native.turn_based,
            **native.metadata,
        }
        self.agents: list[str] = []
        # Optional in PettingZoo too: an env with births has no list of possible agents.
        for optional in ("possible_agents", "state_space"):
            if hasattr(native, optional):
                setattr(self, optional, getattr(native, optional))
        self._world = OneWorld(native)
        self._window = Window(native.name, _FRAMES_PER_SECOND)

    def observation_space(self, agent: str) -> Space[Any]:
        return self._world.kind_of(agent).observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self._world.kind_of(agent).action_space

    def outcome(self) -> dict[str, float] | None:
        """Each team's score once the episode is over, if the env names one. The highest wins."""
        return self._world.outcome

    def state(self) -> NDArray[Any]:
        self._require_started("state")
        return np.array(self.native.state(0))

    def render(self) -> NDArray[np.uint8] | str | None:
        if self.render_mode is None:
            modes = self.metadata["render_modes"]
            raise RuntimeError(f"To render, make the env with a render_mode out of {modes}")
        self._require_started("render")
        frame = self.native.render(0)
        if self.render_mode == "human":
            self._window.show(frame)
            return None
        return frame if isinstance(frame, str) else frame.copy()

    def close(self) -> None:
        self._window.close()

    def _require_started(self, method: str) -> None:
        if not self._world.started:
            raise RuntimeError(f"Call reset() before {method}()")

    def _show(self) -> None:
        if self.render_mode == "human":
            self.render()


class ParallelFace(_Face, ParallelEnv[str, Any, Any]):  # type: ignore[misc]
    """Everyone acts at once. An agent that waits stays listed, and gets no observation."""

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], Infos]:
        report = self._world.reset(seed)
        return self._take(report), report.infos

    def step(
        self, actions: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        report = self._world.step(actions)
        observations = self._take(report)
        return observations, report.rewards, report.terminations, report.truncations, report.infos

    def _take(self, report: Report) -> dict[str, Any]:
        self.agents = report.living
        self._show()
        waiting = set(report.living).difference(report.acting)
        return {agent: obs for agent, obs in report.observations.items() if agent not in waiting}


class AECFace(_Face, AECEnv[str, Any, Any]):  # type: ignore[misc]
    """Agents take turns. The world ticks once all who must act have chosen."""

    agent_selection: str
    _cumulative_rewards: dict[str, float]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        report = self._world.reset(seed)
        self._observations: dict[str, Any] = {}
        self._cumulative_rewards = {}
        self._take(report)

    def observe(self, agent: str) -> Any:
        """The agent's latest observation, or zeros if it has had none."""
        if agent in self._observations:
            return deepcopy(self._observations[agent])
        space = self.observation_space(agent)
        return next(iter(iterate(batch_space(space), create_empty_array(space, n=1))))

    def step(self, action: Any) -> None:
        if not self.agents:
            self._world.require_running()
        agent = self.agent_selection
        if self._has_ended(agent):
            self._was_dead_step(action)
            # Otherwise a returning id would inherit it.
            self._observations.pop(agent, None)
            if self.agents and not self._turns and self.agent_selection not in self.agents:
                self._take(self._world.step({}))
            return
        self._actions[agent] = self._world.checked(agent, action)
        self._cumulative_rewards[agent] = 0.0
        self._turns.popleft()
        if not self._turns:
            self._take(self._world.step(self._actions))
            return
        if len(self._actions) == 1:
            self._clear_rewards()
        self.agent_selection = self._turns[0]

    def _has_ended(self, agent: str) -> bool:
        return self.terminations[agent] or self.truncations[agent]

    def _take(self, report: Report) -> None:
        owed = dict(report.rewards)
        # An AECEnv has no way to pass a tick in which nobody acts or ends.
        while not report.acting and len(report.living) == len(report.rewards) > 0:
            self._observations.update(report.observations)
            passed, report = report, self._world.step({})
            for agent, info in passed.infos.items():
                if "parent" in info and agent in report.infos:
                    report.infos[agent].setdefault("parent", info["parent"])
            owed = {agent: owed.get(agent, 0.0) + pay for agent, pay in report.rewards.items()}
        self.agents = list(report.rewards)
        self.rewards = owed
        self._cumulative_rewards = {
            agent: self._cumulative_rewards.get(agent, 0.0) + pay for agent, pay in owed.items()
        }
        self.terminations, self.truncations = report.terminations, report.truncations
        self.infos = report.infos
        known = self._observations | report.observations
        self._observations = {agent: known[agent] for agent in self.agents if agent in known}
        self._actions: dict[str, Any] = {}
        self._turns: deque[str] = deque(report.acting)
        self._skip_agent_selection = None
        if report.acting:
            self.agent_selection = report.acting[0]
            self._deads_step_first()
        else:
            self.agent_selection = next(agent for agent in self.agents if self._has_ended(agent))
        self._show()
