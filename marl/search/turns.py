"""The positions of an AEC env, as a search reads them and copies them."""

import io
import pickle
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv

from marl.data.batch import Array
from marl.errors import EnvError, SettingsError
from marl.worlds.masks import LooseMaskReader
from marl.worlds.spaces import Spaces
from marl_envs import NativeEnv, as_pettingzoo
from marl_envs.boards.rules import LARGEST_SCORE

OVER_AT_RESET = "its game is over as soon as it is reset"
_SHARED: ContextVar[list[Any]] = ContextVar("shared")


class Position(NamedTuple):
    """Only `mover` and `reward` mean anything where the game is over."""

    mover: int
    """The index of the player to move, or -1 where the game is over."""
    reward: Array
    """What the last move paid each player."""
    mask: Array
    obs: Array
    """One packed observation, with a leading axis of 1."""
    info: Mapping[str, Any]


class Positions(NamedTuple):
    """The fields of `Position`, with a row per position."""

    mover: Array
    reward: Array
    mask: Array
    obs: Array
    infos: Sequence[Mapping[str, Any]] | None = None

    @staticmethod
    def of(rows: Sequence[Position]) -> "Positions":
        movers, rewards, masks, obs, infos = zip(*rows, strict=True)
        return Positions(
            np.array(movers), np.array(rewards), np.array(masks), np.concatenate(obs), infos
        )


class TurnReader:
    """Numbers the players of an env, and packs what they see. `env` has been reset."""

    def __init__(self, env: Any, name: str, mask: Any = None) -> None:
        self.name, self._mask = name, mask
        self._env, self._masks = env, LooseMaskReader(mask, env)
        self.agents: list[Hashable] = list(getattr(env, "possible_agents", None) or env.agents)
        if not self.agents:
            raise self.refusal(OVER_AT_RESET)
        pairs = {Spaces(env.observation_space(a), env.action_space(a)) for a in self.agents}
        if len(pairs) > 1:
            raise self.refusal("its players have different spaces, and one network judges for all")
        (self.spaces,) = pairs
        if not self.spaces.action.discrete:
            raise self.refusal(f"its actions are {self.spaces.action.space}, not Discrete")

    def refusal(self, reason: str) -> SettingsError:
        return SettingsError(f"search cannot play {self.name}: {reason}")

    def step(self, env: Any, move: int) -> Array:
        """Make a move, and give ended agents their last turns. Returns each player's reward."""
        env.step(self.spaces.action.to_env(np.array([move]))[0])
        # Read first: those last turns clear the rewards.
        reward = np.array([env.rewards.get(agent, 0.0) for agent in self.agents], np.float64)
        if not np.abs(reward).max() <= LARGEST_SCORE:
            raise EnvError(f"env {self.name} paid {reward}, but a search needs finite rewards")
        pass_ended_agents(env)
        return reward

    def read(self, env: Any, reward: Array | None = None) -> Position:
        codec = self.spaces.action
        paid = np.zeros(len(self.agents)) if reward is None else reward
        if is_over(env):
            no_move = np.zeros(codec.mask_width, bool)
            return Position(-1, paid, no_move, self.spaces.obs.blank(1), {})
        agent = env.agent_selection
        if agent not in self.agents:
            raise self.refusal(f"the agent {agent!r} joins in mid-game")
        obs, info = env.observe(agent), dict(env.infos.get(agent) or {})
        if env is not self._env:  # The mask may come from a method of the env.
            self._env, self._masks = env, LooseMaskReader(self._mask, env)
        mask = codec.pack_masks([self._masks.mask(codec, agent, obs, env.infos)])[0]
        return Position(self.agents.index(agent), paid, mask, self.spaces.obs.pack([obs]), info)


def as_aec(env: Any) -> Any:
    """A native env's PettingZoo face, or any other env as it is."""
    return as_pettingzoo(env) if isinstance(env, NativeEnv) else env


def pass_ended_agents(env: Any) -> None:
    while not is_over(env) and has_ended(env, env.agent_selection):
        env.step(None)


def has_ended(env: Any, agent: Hashable) -> bool:
    return bool(env.terminations.get(agent) or env.truncations.get(agent))


def is_over(env: Any) -> bool:
    return all(has_ended(env, agent) for agent in env.agents)


class SavedEnv:
    """An env as it is now. Raises whatever pickle raises for an env that cannot be copied.

    `copy.deepcopy` will not do: most PettingZoo envs copy only their constructor's arguments, and
    so come back as a fresh game.
    """

    def __init__(self, env: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(env)
        self._data, self._shared = file.getvalue(), pickler.shared

    def identity(self) -> bytes:
        """Equal for envs of the same classes in the same state. Keep a copy while using it."""
        parts = (id(part) if callable(part) else type(part) for part in self._shared)
        return self._data + repr(list(parts)).encode()

    def open(self) -> Any:
        """A new copy, which draws nothing."""
        token = _SHARED.set(self._shared)
        try:
            return pickle.loads(self._data)
        finally:
            _SHARED.reset(token)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _shared or value is _blank or value is _fill:
            return NotImplemented
        if _holds_no_position(value):
            self.shared.append(value)
            return _shared, (len(self.shared) - 1,)
        if isinstance(value, EzPickle) or (isinstance(value, AECEnv) and _plain(value)):
            state = vars(value) | ({"render_mode": None} if "render_mode" in vars(value) else {})
            return _blank, (type(value),), state, None, None, _fill
        return super().reducer_override(value)


def _holds_no_position(value: Any) -> bool:
    if isinstance(value, type | ModuleType | Space):
        return True
    if isinstance(value, FunctionType):
        return value.__closure__ is None
    return type(value).__module__.partition(".")[0] in ("pygame", "numba")


def _plain(env: Any) -> bool:
    """Whether the env leaves pickling alone. One that does not may have a handle to rebuild."""
    return not hasattr(type(env), "__setstate__") or getattr(env, "render_mode", None) == "human"


def _shared(index: int) -> Any:
    return _SHARED.get()[index]


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
