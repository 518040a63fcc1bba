"""The positions of an AEC env, as a search reads them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.errors import EnvError, SettingsError
from marl.worlds.masks import LooseMaskReader
from marl.worlds.spaces import Spaces
from marl_envs import NativeEnv, as_pettingzoo
from marl_envs.boards.rules import LARGEST_SCORE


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
