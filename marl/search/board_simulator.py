"""Positions of a game from the board kit, stepped by compiled code."""

from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.search.simulator import Positions, Simulator, Stakes
from marl.worlds.spaces import Spaces
from marl_envs.boards import BoardGame
from marl_envs.boards.rules import Rules, States, observe_one, play_one
from marl_envs.compiled import kernel


class BoardSimulator(Simulator):
    def __init__(self, game: BoardGame, spaces: Spaces, stakes: Stakes) -> None:
        self._game, self.spaces, self.stakes = game, spaces, stakes

    def replay(self, seeds: Array, moves: Array, lengths: Array) -> States:
        game = self._game
        states, mask = game.initial(len(moves)), np.zeros(game.moves, np.bool_)
        game._run(_replay, states, moves, lengths, mask, np.zeros(game.players))
        return states

    def root_of(self, env: Any) -> States:
        states: States = env.native.states.copy()
        return states

    def begin(self, roots: States, size: int) -> Positions:
        game = self._game
        self._states = np.empty((len(roots), size, roots.shape[1]), np.int32)
        self._states[:, 0] = roots
        obs, rewards = game.observations(roots), np.zeros((len(roots), game.players))
        return Positions(game.mover(roots), rewards, game.legal(roots), obs)

    def expand(self, trees: Array, parents: Array, moves: Array, node: int) -> Positions:
        game, count, (_, size, cells) = self._game, len(trees), self._states.shape
        obs = np.empty(count, self.spaces.obs.dtype)
        views = np.zeros(obs["observation"].shape, obs["observation"].dtype)
        new = Positions(
            mover=np.empty(count, np.int64),
            reward=np.empty((count, game.players)),
            mask=np.empty((count, game.moves), np.bool_),
            obs=obs,
        )
        places = (trees * size + parents, trees * size + node)
        game._run(_expand, self._states.reshape(-1, cells), *places, moves, *new[:3], views)
        obs["observation"], obs["action_mask"] = views, new.mask
        return new


@kernel
def _replay(rules: Rules, states: States, moves: Any, lengths: Any, mask: Any, scores: Any) -> None:
    for row in range(len(states)):
        rules.trace[1] = row
        for ply in range(lengths[row]):
            play_one(rules, states[row], np.int64(moves[row, ply]), mask, scores)


@kernel
def _expand(
    rules: Rules,
    states: States,
    parents: Any,
    children: Any,
    moves: Any,
    movers: Any,
    rewards: Any,
    masks: Any,
    views: Any,
) -> None:
    for row in range(len(parents)):
        rules.trace[1] = children[row]
        state = states[children[row]]
        for cell in range(len(state)):
            state[cell] = states[parents[row], cell]
        play_one(rules, state, moves[row], masks[row], rewards[row])
        movers[row] = max(state[-1], -1)
        if movers[row] >= 0:
            observe_one(rules, state, movers[row], views[row])
