"""A whole OpenSpiel game, in the form that OpenSpiel's solvers take a policy in."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyspiel

from marl_envs.openspiel.env import OpenSpielGame, SimultaneousGame

Table = dict[str, list[tuple[int, float]]]
"""A policy: by information state, each legal move with its chance."""
_SURELY_LARGER = 100
"""An estimate that is this many times the limit spares us the walk."""


class NoGameTree(Exception):
    """The game cannot be walked whole. The message says why."""


class Decision(NamedTuple):
    agent: str
    observation: dict[str, Any]


class GameTree:
    """Every decision of a small game, by the information state that OpenSpiel's solvers use."""

    def __init__(self, env: OpenSpielGame, most_histories: int) -> None:
        kind = env.game.get_type()
        if kind.chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC:
            raise NoGameTree("it does not list the outcomes of its dice")
        if not kind.provides_information_state_string:
            raise NoGameTree("it does not name its information states")
        at_once = isinstance(env, SimultaneousGame)
        self.game = pyspiel.convert_to_turn_based(env.game) if at_once else env.game
        """Simultaneous moves become turns that the other players do not see."""
        too_large = NoGameTree(f"it has more than {most_histories:,} histories")
        if _estimated_size(self.game) > _SURELY_LARGER * most_histories:
            raise too_large
        self.decisions: dict[str, Decision] = {}
        self.longest = 0
        """The most ticks of any game."""
        self._env = env
        self._routes: dict[str, tuple[str, int] | None] = {}
        nobody_moved = (None,) * len(env.possible_agents)
        starts = self.game.new_initial_state(), env.game.new_initial_state()
        open_: list[Any] = [(*starts, {}, nobody_moved, 0)]
        histories = 1
        while open_:
            children = self._children(*open_.pop())
            open_ += children
            if (histories := histories + len(children)) > most_histories:
                raise too_large

    def best_response(self, seat: int, policy: Table) -> dict[tuple[float, ...], float]:
        """The chance of each list of returns, if `seat` plays OpenSpiel's best response."""
        solver = pyspiel.TabularBestResponse(self.game, seat, policy)
        moves, endings = solver.get_best_response_actions(), defaultdict[Any, float](float)
        open_ = [(self.game.new_initial_state(), 1.0)]
        while open_:
            position, chance = open_.pop()
            if position.is_terminal():
                endings[tuple(position.returns())] += chance
                continue
            if position.is_chance_node():
                odds = position.chance_outcomes()
            elif position.current_player() == seat:
                odds = [(moves[position.information_state_string()], 1.0)]
            else:
                odds = policy[position.information_state_string()]
            open_ += [(position.child(move), chance * share) for move, share in odds if share]
        return endings

    def _children(
        self, turn: Any, position: Any, chosen: dict[int, int], last: tuple[Any, ...], ticks: int
    ) -> list[Any]:
        """`turn` is `position` after the simultaneous moves in `chosen`.

        `last` has each player's latest information state and move.
        """
        self.longest = max(self.longest, ticks)
        if turn.is_terminal():
            return []
        if turn.is_chance_node():
            rolls = turn.legal_actions()
            return [(turn.child(roll), position.child(roll), {}, last, ticks) for roll in rolls]
        seat, known = turn.current_player(), turn.information_state_string()
        self._note(known, seat, position, last[seat])
        children = []
        for move in turn.legal_actions():
            moves, after = chosen | {seat: move}, self._after(position, chosen | {seat: move})
            route = (*last[:seat], (known, move), *last[seat + 1 :])
            if after is None:
                children.append((turn.child(move), position, moves, route, ticks))
            else:
                children.append((turn.child(move), after, {}, route, ticks + 1))
        return children

    def _note(self, known: str, seat: int, position: Any, route: tuple[str, int] | None) -> None:
        seen = Decision(self._env.possible_agents[seat], self._env.observation_at(position, seat))
        first = self.decisions.setdefault(known, seen)
        if self._routes.setdefault(known, route) != route:
            raise NoGameTree("its players forget their own moves")
        if not np.array_equal(first.observation["observation"], seen.observation["observation"]):
            raise NoGameTree("its observations show more than its information states")

    def _after(self, position: Any, moves: dict[int, int]) -> Any:
        """None until every player that must move has moved."""
        if not position.is_simultaneous_node():
            return position.child(*moves.values())
        seats = range(len(self._env.possible_agents))
        if any(seat not in moves and position.legal_actions(seat) for seat in seats):
            return None
        after = position.clone()
        after.apply_actions([moves.get(seat, pyspiel.INVALID_ACTION) for seat in seats])
        return after


def _estimated_size(game: Any) -> float:
    """Knuth's estimate of a tree's leaves: the product of the choices along a random game."""
    rng, products = np.random.default_rng(0), []
    for _ in range(9):
        position, product = game.new_initial_state(), 1.0
        while not position.is_terminal():
            moves = position.legal_actions()
            product *= len(moves)
            position.apply_action(moves[rng.integers(len(moves))])
        products.append(product)
    return sorted(products)[len(products) // 2]
