"""`BoardGame`: five small functions, as a native env whose states can be copied and stepped."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from marl_envs.boards import rules
from marl_envs.boards.checked import recursion_start
from marl_envs.boards.rules import NOBODY, USAGE, Rules, States
from marl_envs.inputs import InputChecks, check_range, copy_arrays, overwrite_arrays
from marl_envs.native import Indices, Kind, NativeEnv
from marl_envs.one_world import Report
from marl_envs.pettingzoo_adapters import AECFace
from marl_envs.settings import finite, whole
from marl_envs.ticks import ACTS, BORN, OBSERVED, TERMINATED, Group, Orders, Tick

Shape = int | tuple[int, ...]
_MOST = 2**16


class BoardFace(AECFace):
    """A board game as an AECEnv that behaves as PettingZoo's classic games do.

    Anyone may observe at any time. The mask is in the observation of the selected agent.
    """

    native: "BoardGame"

    def observe(self, agent: str) -> dict[str, Any]:
        self._require_started("observe")
        game = self.native
        if agent not in game.possible_agents:
            raise KeyError(f"{agent!r} is no agent of {game.name}: {game.possible_agents}")
        view = game.observations(game.states, game.possible_agents.index(agent))["observation"]
        mask = game._legal(game.states, finished_too=True) & (agent == self.agent_selection)
        return {"observation": view[0].copy(), "action_mask": mask[0].astype("int8")}

    def _take(self, report: Report) -> None:
        report.infos = {agent: {} for agent in report.infos}
        super()._take(report)
        if not report.acting:
            self.agent_selection = self.native.possible_agents[-1 - self.native.states[0, -1]]


class BoardGame(NativeEnv):
    """A turn-based game without chance or hidden information. Player 0 moves first.

    The board is an int32 array. The five functions are compiled with numba, and every array that
    they fill in starts as zeros:

    - `start(board)` sets up the board.
    - `legal(board, player, mask)` sets `mask[move]` for each legal move.
    - `play(board, player, move)` changes the board, and returns who moves next.
    - `result(board, player, scores)` returns whether the game is over, and if so sets each
      player's score. `player` would be the next to move.
    - `observe(board, player, obs)` fills in what the player sees.

    `observation` is a shape, for flags of 0 and 1, or a Box. `text(board, player)` is plain Python
    that draws the board. The agents are `player_<n>`, where n counts from `first_id`.
    `return_bounds` are the lowest and the highest score, with which a search proves wins sooner.
    """

    render_modes = ("ansi",)
    turn_based = True
    pays_at_end = True
    aec_face = BoardFace

    def __init__(
        self,
        name: str,
        *,
        board: Shape,
        moves: int,
        observation: Shape | spaces.Box,
        start: Callable[..., None],
        legal: Callable[..., None],
        play: Callable[..., int],
        result: Callable[..., bool],
        observe: Callable[..., None],
        text: Callable[[States, int], str] | None = None,
        players: int = 2,
        first_id: int = 0,
        return_bounds: tuple[float, float] | None = None,
    ) -> None:
        self.name = name  # type: ignore[misc]
        self.players = whole("players", players, 1, 64)
        self.moves = whole("moves", moves, 1, _MOST)
        self._shape = _shape("board", board)
        self._first_id = whole("first_id", first_id, 0, _MOST)
        self._functions = dict(zip(USAGE, (start, legal, play, result, observe), strict=True))
        self._text = text
        self.metadata = {"perfect_information": True}
        if return_bounds is not None:
            self.metadata["return_bounds"] = _bounds(return_bounds)
        if not isinstance(observation, spaces.Box):
            observation = spaces.Box(0, 1, _shape("observation", observation), np.int8)
        self._view = observation
        mask = spaces.Box(0, 1, (self.moves,), np.int8)
        parts: dict[str, spaces.Space[Any]] = {"observation": observation, "action_mask": mask}
        self.kinds = (Kind("player", spaces.Dict(parts), spaces.Discrete(self.moves)),)
        self._row = np.dtype([(key, parts[key].dtype, parts[key].shape) for key in sorted(parts)])
        self.possible_agents = [f"player_{first_id + seat}" for seat in range(self.players)]
        self.teams = tuple(self.possible_agents)
        self._trace = np.zeros(2, np.int64)

        self._start = np.zeros((1, math.prod(self._shape) + 1), np.int32)
        self._start_mask, scores = np.zeros(self.moves, np.bool_), np.zeros(self.players)
        self._run(rules.begin, self._start, self._start_mask, scores, row=0)
        if self._start[0, -1] < 0:
            raise ValueError(f"{name} is over before the first move, says result()")
        for player in range(self.players):
            if not observation.contains(self.observations(self._start, player)["observation"][0]):
                raise ValueError(
                    f"observe() of {name} gives values outside {observation}. "
                    "Pass a gymnasium Box with wider bounds as `observation`"
                )

    @cached_property
    def _compiled(self) -> list[tuple[Any, Any]]:
        board, obs = np.zeros(self._shape, np.int32), np.zeros(self._view.shape, self._view.dtype)
        return rules.compile_functions(self.name, self._functions, board, obs)

    @cached_property
    def _rules(self) -> Rules:
        return rules.make_rules(self._compiled, self._shape, self.players, self.moves, self._trace)

    def __getstate__(self) -> dict[str, Any]:
        """Without the pointers to compiled code, which a copy finds again, or the last call."""
        state = {k: v for k, v in vars(self).items() if k not in ("_compiled", "_rules")}
        return state | {"_trace": np.zeros(2, np.int64)}

    def _run(self, loop: Any, states: States, *args: Any, row: int | None = None) -> None:
        """Call `loop(rules, states, *args)`, a kernel. An error names the function and board."""
        compiled = self._rules
        try:
            loop(compiled, states if row is None else states[row], *args)
        except Exception as error:
            recursion_start.value = 0
            role, state = list(USAGE)[self._trace[0]], states[self._trace[1]]
            sizes = (
                f". The shapes are: board {self._shape}, mask ({self.moves},), scores "
                f"({self.players},), obs {self._view.shape}"
            )
            raise ValueError(
                f"{role}() of {self.name} failed: {error}{sizes * isinstance(error, IndexError)}. "
                f"The board was:\n{self.board(state)}"
            ) from error

    # States, apart from any world. Each method takes and gives one row per state.

    def initial(self, count: int = 1) -> States:
        """States at the start of the game."""
        return self._start.repeat(count, axis=0)

    def after(self, states: States, moves: ArrayLike) -> States:
        """New states, each one legal move later."""
        states, masks = self._checked(states).copy(), self.legal(states)
        rows = np.arange(len(states))
        chosen = np.broadcast_to(moves, len(states)).astype(np.int64)
        wrong = (chosen != moves) | (chosen < 0) | (chosen >= self.moves)
        wrong |= ~masks[rows, chosen % self.moves]
        if wrong.any():
            row = wrong.argmax()
            move = np.broadcast_to(moves, len(states))[row]
            raise ValueError(f"The move {move} is not legal here:\n{self.text(states[row])}")
        self._run(rules.play_rows, states, rows, chosen, masks, np.zeros((len(rows), self.players)))
        return states

    def mover(self, states: States) -> Indices:
        """The player to move, or -1 where the game is over."""
        return np.maximum(self._checked(states)[:, -1], -1).astype(np.int64)

    def legal(self, states: States) -> NDArray[np.bool_]:
        """[states, moves]. A finished game has no legal move."""
        return self._legal(states, finished_too=False)

    def scores(self, states: States) -> NDArray[np.float64]:
        """[states, players]: the results of finished games, and zeros for the others."""
        scores = np.zeros((len(states), self.players))
        self._run(rules.score_rows, self._checked(states), scores)
        return scores

    def observations(self, states: States, player: ArrayLike | None = None) -> NDArray[Any]:
        """What a player sees, by default the mover, in the fields of the observation space."""
        states, mover = self._checked(states), self.mover(states)
        players = mover if player is None else np.broadcast_to(player, len(states)).astype(np.int64)
        if player is not None and ((players < 0) | (players >= self.players)).any():
            raise ValueError(f"{self.name} has the players 0 to {self.players - 1}, not {player}")
        masks = self.legal(states) & (players == mover)[:, None]
        return self._observed(states, np.arange(len(states)), players, masks)

    def board(self, state: States) -> States:
        """The board of one state, as the game's functions see it."""
        return state[:-1].reshape(self._shape)

    def text(self, state: States) -> str:
        """One state, drawn for a terminal."""
        board, player = self.board(state).copy(), int(max(state[-1], -1 - state[-1]))
        return str(board) if self._text is None else self._text(board, player)

    def _checked(self, states: States) -> States:
        states = np.ascontiguousarray(states, np.int32)
        if states.shape[1:] != self._start.shape[1:]:
            raise ValueError(
                f"States of {self.name} have the shape (count, {self._start.shape[1]}), "
                f"not {states.shape}"
            )
        check_range("The last cell of a state", states[:, -1], -self.players, self.players)
        return states

    def _legal(self, states: States, *, finished_too: bool) -> NDArray[np.bool_]:
        masks = np.zeros((len(states), self.moves), np.bool_)
        self._run(rules.legal_rows, self._checked(states), masks, finished_too)
        return masks

    def _observed(
        self, states: States, rows: Indices, players: Indices, masks: NDArray[np.bool_]
    ) -> NDArray[Any]:
        views = np.zeros((len(rows), *self._view.shape), self._view.dtype)
        self._run(rules.observe_rows, states, rows, players, views)
        obs = np.empty(len(rows), self._row)
        obs["observation"], obs["action_mask"] = views, masks
        return obs

    # The native protocol.

    def allocate(self, num_worlds: int) -> None:
        self.states = self.initial(num_worlds)
        """The state of each world. Copy a row to clone that world."""
        self._masks = np.tile(self._start_mask, (num_worlds, 1))
        self._scores = np.zeros((num_worlds, self.players))
        self._checks = InputChecks(num_worlds, self.kinds, [range(self.players)])
        self._born = np.zeros(num_worlds, np.uint8)
        self._seats = np.tile(np.arange(self.players), num_worlds)

    def reset(self, worlds: Indices, seeds: Indices) -> None:
        worlds = self._checks.worlds(worlds)
        self.states[worlds], self._masks[worlds] = self._start, self._start_mask
        self._scores[worlds], self._born[worlds] = 0, BORN

    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        self._born[self._checks.step(worlds, orders)] = 0
        for order in orders:
            rows, moves = (np.asarray(part, np.int64) for part in (order.world, order.action))
            self._run(rules.play_rows, self.states, rows, moves, self._masks, self._scores)

    def observe(self, worlds: Indices) -> Tick:
        worlds = self._checks.worlds(worlds)
        world, seat = worlds.repeat(self.players), self._seats[: len(worlds) * self.players]
        mover = self.states[:, -1].take(world)
        acts, over = mover == seat, mover < 0
        masks = self._masks.take(world, axis=0) & acts[:, None]
        flags = acts * np.uint8(ACTS | OBSERVED) | over * np.uint8(TERMINATED | OBSERVED)
        group = Group(
            kind=0,
            world=world,
            slot=seat,
            team=seat,
            number=seat + self._first_id,
            flags=flags | self._born.take(world),
            reward=self._scores.take(worlds, axis=0).ravel(),
            obs=self._observed(self.states, world, np.where(acts | over, seat, NOBODY), masks),
            mask=masks,
        )
        return Tick(groups=[group], done=worlds[over[:: self.players]])

    def outcome(self, worlds: Indices) -> NDArray[np.float64]:
        return self._scores[worlds]

    def render(self, world: int) -> str:
        return self.text(self.states[world])

    def save(self) -> dict[str, NDArray[Any]]:
        return copy_arrays(self._arrays())

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        overwrite_arrays(self._arrays(), saved, lambda new: self._checked(new["states"]))

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "states": self.states,
            "masks": self._masks,
            "scores": self._scores,
            "births": self._born,
        }


def _bounds(bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) == (2,):
        lowest, highest = (finite("Each of return_bounds", bound) for bound in bounds)
        if lowest <= highest:
            return lowest, highest
    raise ValueError(f"return_bounds must be (lowest, highest), not {bounds!r}")


def _shape(name: str, shape: Shape) -> tuple[int, ...]:
    sizes: tuple[Any, ...] = tuple(shape) if isinstance(shape, tuple | list) and shape else (shape,)
    return tuple(whole(f"Each size of {name}", size, 1, _MOST) for size in sizes)
