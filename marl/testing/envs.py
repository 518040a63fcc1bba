"""The envs that play a timeline. Each raises AssertionError when it is driven wrongly."""

import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import AECEnv, ParallelEnv

from marl.errors import SettingsError
from marl.testing.playthrough import NO_ACTION, TAGS, Playthrough, action_code, agent_id
from marl.testing.script import Quirk, Script

ByAgent = dict[Any, Any]


@dataclass
class _News:
    """What one tick tells the agents."""

    obs: ByAgent = field(default_factory=dict)
    rewards: ByAgent = field(default_factory=dict)
    terminations: ByAgent = field(default_factory=dict)
    truncations: ByAgent = field(default_factory=dict)
    infos: ByAgent = field(default_factory=dict)


class _Stage:
    """The part that all three styles share."""

    style: str
    render_mode = None

    def __init__(self, script: Script, name: str) -> None:
        self.metadata = {"name": name, "render_modes": []}
        self._script = script
        self._ids = {agent: agent_id(script, agent) for agent in script.agents}
        if Quirk.NO_POSSIBLE_AGENTS not in script.quirks:
            self.possible_agents = list(self._ids.values())
        self._random = random.Random()
        self._buffers: dict[tuple[str, Hashable], Any] = {}
        self._spaces: dict[tuple[str | None, int], tuple[Space[Any], Space[Any]]] = {}
        self._start(0)
        self._tick = script.end

    def _start(self, tag: int) -> None:
        self._playthrough = Playthrough(self._script, tag, self.style)
        self._tick = 0
        self._last_actions: dict[int, float] = {}
        lives = reversed(list(enumerate(self._script.lives)))
        # Each id's latest life, or its first until it is born.
        self._life_of = {self._ids[life.agent]: index for index, life in lives}

    def _reset(self, seed: int | None) -> _News:
        if Quirk.STRICT in self._script.quirks:
            self._require(
                type(seed) is int and 0 <= seed < 2**31,
                f"the seed {seed!r} is not a Python int below 2**31",
            )
        if seed is not None:
            self._random.seed(int(seed))
        self._start(self._random.randrange(TAGS) if seed is None else int(seed) % TAGS)
        return self._news()

    def _advance(self) -> _News:
        self._tick += 1
        return self._news()

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise AssertionError(f"{self.metadata['name']}, tick {self._tick}: {problem}")

    def _spaces_of(self, agent: Hashable) -> tuple[Space[Any], Space[Any]]:
        life, playthrough = self._life_of[agent], self._playthrough
        # PettingZoo wants the same object on every call.
        key = self._script.lives[life].spaces, playthrough.tag % 2
        if key not in self._spaces:
            self._spaces[key] = playthrough.observation_space(life), playthrough.action_space(life)
        return self._spaces[key]

    def _actors(self) -> list[Hashable]:
        return [self._ids[life.agent] for life in self._script.lives if life.acts(self._tick)]

    def _living(self) -> list[Hashable]:
        lives = self._script.lives
        return [self._ids[life.agent] for life in lives if life.born <= self._tick < life.ended]

    def _take_all(self, actions: Mapping[Any, Any], wanted: list[Hashable]) -> None:
        self._require(self._tick < self._script.end, "step() was called with no episode running")
        missing = [agent for agent in wanted if agent not in actions]
        surplus = [agent for agent in actions if agent not in wanted]
        self._require(not missing, f"no action was given for {missing}")
        self._require(not surplus, f"an action was given for {surplus}, who must not act now")
        for agent, action in actions.items():
            self._take(agent, action)

    def _take(self, agent: Hashable, action: Any) -> None:
        space, life = self._spaces_of(agent)[1], self._life_of[agent]
        if isinstance(space, spaces.Box):
            typed = isinstance(action, np.ndarray) and action.dtype == space.dtype
        elif Quirk.STRICT in self._script.quirks:
            typed = type(action) is int
        else:
            typed = np.ndim(action) == 0 and np.asarray(action).dtype.kind in "iu"
        subject = f"the action {action!r} of {agent!r}"
        self._require(typed, f"{subject} has the wrong type for {space}")
        self._require(space.contains(action), f"{subject} is outside {space}")
        if self._script.lives[life].acts(self._tick):
            self._require(
                self._playthrough.allows(life, self._tick, action), f"{subject} is masked"
            )
            self._last_actions[life] = action_code(action)

    def _news(self) -> _News:
        script, tick, news = self._script, self._tick, _News()
        if tick == script.raises_at:
            raise RuntimeError(f"the timeline says that the env raises at {tick}")
        for index, life in enumerate(script.lives):
            agent = self._ids[life.agent]
            lingering = self.style == "parallel" and life.ended < tick < life.lingers_until
            if not (life.born <= tick <= life.ended or lingering):
                continue
            self._life_of[agent] = index
            over = tick >= life.ended
            if over and life.how == "vanished" and self.style != "rllib":
                continue
            news.rewards[agent] = 0.0 if lingering else script.reward(index, tick)
            news.terminations[agent] = over and life.terminated
            news.truncations[agent] = over and life.how != "terminated"
            if life.acts(tick) or (over and life.seen):
                last_action = self._last_actions.get(index, NO_ACTION)
                news.obs[agent] = self._playthrough.observation(index, tick, last_action)
                news.infos[agent] = self._playthrough.info(index, tick)
        for name, agent in self._ids.items():
            if (name, tick) in script.rewards:
                news.rewards[agent] = script.rewards[name, tick]
            if script.mishaps.get((name, tick)) == "gets a vector":
                news.rewards[agent] = np.ones(2)
        self._add_quirks(news)
        return news

    def _add_quirks(self, news: _News) -> None:
        quirks = self._script.quirks
        if self.style != "aec":  # An AECEnv must list every agent in every dict.
            if Quirk.NO_ZERO_REWARDS in quirks:
                news.rewards = {key: paid for key, paid in news.rewards.items() if np.any(paid)}
            news.infos = {agent: info for agent, info in news.infos.items() if info}
        if Quirk.LOOSE_TYPES in quirks:
            news.obs = {agent: _as_lists(obs) for agent, obs in news.obs.items()}
            news.rewards = {agent: np.float32(paid) for agent, paid in news.rewards.items()}
            for flags in (news.terminations, news.truncations):
                flags.update({agent: np.bool_(flag) for agent, flag in flags.items()})
        if Quirk.REUSED_BUFFERS in quirks:
            for part, values in (("obs", news.obs), ("info", news.infos)):
                for agent, value in values.items():
                    buffer = _overwrite(self._buffers.get((part, agent)), value)
                    values[agent] = self._buffers[part, agent] = buffer
        if Quirk.EXTRA_KEYS in quirks:
            news.infos["__common__" if self.style == "rllib" else "common"] = {"tick": self._tick}
            if self.style == "parallel":
                news.obs["common"] = np.zeros(1, np.float32)
                # Raised too early on purpose: in a ParallelEnv the key means nothing.
                news.terminations["__all__"] = any(news.terminations.values())
                news.truncations["__all__"] = any(news.truncations.values())
        if Quirk.SHUFFLED_KEYS in quirks:
            for part, values in vars(news).items():
                setattr(news, part, dict(self._random.sample(list(values.items()), len(values))))

    def render(self) -> None:
        return None

    def close(self) -> None:
        return None


def _as_lists(obs: Any) -> Any:
    return {key: part.tolist() for key, part in obs.items()} if type(obs) is dict else obs.tolist()


def _overwrite(buffer: Any, value: Any) -> Any:
    """Put the value into the old buffer, if it fits."""
    if isinstance(value, dict):
        if not isinstance(buffer, dict) or buffer.keys() != value.keys():
            return value
        buffer.update({key: _overwrite(buffer[key], part) for key, part in value.items()})
    elif isinstance(value, list | np.ndarray) and np.shape(buffer) == np.shape(value):
        buffer[:] = value
    else:
        return value
    return buffer


class _PettingZooStage(_Stage):
    def __init__(self, script: Script, name: str) -> None:
        super().__init__(script, name)
        self.agents: list[Hashable] = []

    def observation_space(self, agent: Hashable) -> Space[Any]:
        return self._spaces_of(agent)[0]

    def action_space(self, agent: Hashable) -> Space[Any]:
        return self._spaces_of(agent)[1]

    def _list(self, agents: list[Hashable]) -> None:
        if Quirk.SHUFFLED_KEYS in self._script.quirks:
            self._random.shuffle(agents)
        if Quirk.REUSED_BUFFERS in self._script.quirks:
            self.agents[:] = agents
        else:
            self.agents = agents


class ScriptedParallel(_PettingZooStage, ParallelEnv):  # type: ignore[misc]
    style = "parallel"

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        news = self._reset(seed)
        self._list(self._living())
        return news.obs, news.infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        self._take_all(actions, self._actors() + self._lingering())
        news = self._advance()
        self._list(self._living() + self._lingering())
        return news.obs, news.rewards, news.terminations, news.truncations, news.infos

    def _lingering(self) -> list[Hashable]:
        lives, tick = self._script.lives, self._tick
        return [self._ids[life.agent] for life in lives if life.ended <= tick < life.lingers_until]


class ScriptedAEC(_PettingZooStage, AECEnv):  # type: ignore[misc]
    """The agents of a tick move in order of birth. The last move brings the next tick's news."""

    style = "aec"

    def __init__(self, script: Script, name: str) -> None:
        for tick in range(script.end):
            if not any(life.acts(tick) for life in script.lives):
                raise SettingsError(f"everyone waits at {tick}, which a turn-based env cannot do")
        super().__init__(script, name)
        self._turns: list[Hashable] = []

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._cumulative_rewards: ByAgent = {}
        self.infos: ByAgent = {}
        self._start_round(self._reset(seed))

    def observe(self, agent: Hashable) -> Any:
        return self._obs.get(agent)

    def step(self, action: Any) -> None:
        self._require(bool(self._turns), "step() was called with no episode running")
        agent = self._turns[0]
        self.rewards: ByAgent = dict.fromkeys(self.agents, 0.0)
        if self.terminations[agent] or self.truncations[agent]:
            self._require(action is None, f"{agent!r} has ended, so its action must be None")
            self._list([other for other in self.agents if other != agent])
            for values in (self.rewards, self.terminations, self.truncations, self.infos):
                del values[agent]
            del self._cumulative_rewards[agent]
        else:
            self._take(agent, action)
            self._cumulative_rewards[agent] = 0.0
        del self._turns[0]
        if self._turns:
            self.agent_selection = self._turns[0]
        elif self._tick < self._script.end:
            self._start_round(self._advance())

    def _start_round(self, news: _News) -> None:
        living = self._living()
        ended = [agent for agent in news.terminations if agent not in living]
        self._list(ended + living)
        self._turns = ended + self._actors()
        self._obs, self.rewards = news.obs, news.rewards
        self.terminations, self.truncations = news.terminations, news.truncations
        self.infos = {agent: self.infos.get(agent, {}) for agent in self.agents} | news.infos
        self._cumulative_rewards = {
            agent: self._cumulative_rewards.get(agent, 0.0) + news.rewards[agent]
            for agent in self.agents
        }
        if self._turns:
            self.agent_selection = self._turns[0]


class ScriptedRLlib(_Stage):
    """Has no list of agents to vanish from or linger in: one that vanishes is truncated unseen."""

    style = "rllib"

    def get_observation_space(self, agent: Hashable) -> Space[Any]:
        return self._spaces_of(agent)[0]

    def get_action_space(self, agent: Hashable) -> Space[Any]:
        return self._spaces_of(agent)[1]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        news = self._reset(seed)
        return news.obs, news.infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        self._take_all(actions, self._actors())
        news = self._advance()
        news.terminations["__all__"] = news.truncations["__all__"] = False
        if self._tick == self._script.end:
            last = [life for life in self._script.lives if life.ended == self._tick]
            terminal = all(life.terminated for life in last)
            flags = news.terminations if terminal else news.truncations
            flags["__all__"] = True
            for life in last:
                if life.ends_with_episode:
                    del flags[self._ids[life.agent]]
        return news.obs, news.rewards, news.terminations, news.truncations, news.infos
