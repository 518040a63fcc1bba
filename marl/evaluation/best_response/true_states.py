"""The whole state of a game after each move, which says when two routes lead to one position.

Equal observations do not: an observation may leave out what decides the game later.
"""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.search.turns import SavedEnv, as_aec, pass_ended_agents
from marl.worlds import EnvSource, Spaces, close_env, env_style
from marl_envs.boards.game import BoardFace, BoardGame

_MOST_BYTES = 2**29


class CannotCopy(Exception):
    """Copies of the env fail, go another way than the env, or fill the memory."""


class State(NamedTuple):
    key: Hashable
    """Equal only for states from which the game goes on alike."""
    data: Any = None


class Step(NamedTuple):
    """A move, and what the next mover then saw in the real env."""

    before: State | None
    """None for the reset."""
    move: int
    obs: Array
    spaces: Spaces


class Routes:
    """Every route is a position of its own, which is right for any env."""

    def after(self, steps: Sequence[Step]) -> list[State]:
        return [State(object()) for _ in steps]


class _Boards(Routes):
    def __init__(self, game: BoardGame) -> None:
        self._game = game

    def after(self, steps: Sequence[Step]) -> list[State]:
        states = self._game.initial(len(steps))
        moved = [row for row, step in enumerate(steps) if step.before]
        if moved:
            before = np.stack([step.before.data for step in steps if step.before])
            states[moved] = self._game.after(before, [steps[row].move for row in moved])
        return [State(state.tobytes(), state) for state in states]


class _Copies(Routes):
    """States are equal if pickled copies of the env are, and each agent has earned as much."""

    def __init__(self, start: SavedEnv) -> None:
        self._start, self._known, self._bytes = start, dict[Hashable, State](), 0

    def after(self, steps: Sequence[Step]) -> list[State]:
        try:
            return [self._after(step) for step in steps]
        except Exception as error:
            raise CannotCopy from error

    def _after(self, step: Step) -> State:
        copy, spaces, earned = step.before.data if step.before else (self._start, None, {})
        env, earned = copy.open(), dict(earned)
        if spaces:
            env.step(spaces.action.to_env(np.array([step.move]))[0])
            for agent, reward in env.rewards.items():
                earned[agent] = round(earned.get(agent, 0.0) + float(reward), 9)
            pass_ended_agents(env)
        if step.spaces.obs.pack([env.observe(env.agent_selection)]).tobytes() != step.obs.tobytes():
            raise CannotCopy
        copy = SavedEnv(env)
        identity = copy.identity()
        key = hashlib.sha256(identity).digest(), frozenset(earned.items())
        if key not in self._known:
            self._known[key] = State(key, (copy, step.spaces, earned))
            self._bytes += len(identity)
        if self._bytes > _MOST_BYTES:
            raise CannotCopy
        return self._known[key]


def true_states(source: EnvSource, *, may_crash: bool) -> Routes:
    """An env that `may_crash` is not played in this process."""
    if may_crash:
        return Routes()
    env = as_aec(source.make())
    try:
        if type(env) is BoardFace and type(env.native) is BoardGame and source.mask is None:
            return _Boards(env.native)
        if env_style(env) != "aec":
            return Routes()
        env.reset(seed=0)
        return _Copies(SavedEnv(env))
    except Exception:  # It holds something that pickle refuses.
        return Routes()
    finally:
        close_env(env)
