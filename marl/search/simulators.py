"""How a search sees a game: a simulator holds a position for each node of some trees."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.search.probe import Payoffs, Refuted, probe, require_declaration
from marl.search.turns import Position, Positions, SavedEnv, TurnReader, as_aec
from marl.worlds import EnvSource, Spaces
from marl.worlds.declarations import read_declaration
from marl_envs.boards.game import BoardFace, BoardGame
from marl_envs.boards.rules import Rules, States, observe_one, play_one
from marl_envs.compiled import kernel

Line = tuple[int | SavedEnv, tuple[int, ...]]
"""A position: a seed or a copy of the env, and the moves from there."""


class Simulator(ABC):
    def __init__(self, spaces: Spaces, payoffs: Payoffs) -> None:
        self.spaces, self.payoffs = spaces, payoffs

    @abstractmethod
    def replay(self, seeds: Array, moves: Array, lengths: Array) -> Any:
        """Roots: each game after `moves[game, : lengths[game]]`."""

    @abstractmethod
    def root_of(self, env: Any) -> Any:
        """Roots: just the present position of this AEC env, which is not touched."""

    @abstractmethod
    def begin(self, roots: Any, size: int) -> Positions:
        """Start a tree of up to `size` nodes at each root, which is its node 0.

        A root's `reward` is all that the game has paid so far, or NaN if that is unknown.
        """

    @abstractmethod
    def expand(self, trees: Array, parents: Array, moves: Array, node: int) -> Positions:
        """In each of these trees, make `node` the position after a move from a parent."""


class EnvSimulator(Simulator):
    """Steps any AEC env in Python, one position at a time.

    In a run, a spare env replays each position from its seed, which works for every env. A user's
    env has no known past, so it is copied.
    """

    def __init__(self, spare: Any, reader: TurnReader, payoffs: Payoffs) -> None:
        super().__init__(reader.spaces, payoffs)
        self._spare, self._reader = spare, reader
        self._paid_before_a_copy = 0.0 if read_declaration(spare).pays_at_end else np.nan

    def replay(self, seeds: Array, moves: Array, lengths: Array) -> list[Line]:
        games = zip(seeds.tolist(), moves.tolist(), lengths.tolist(), strict=True)
        return [(seed, tuple(played[:length])) for seed, played, length in games]

    def root_of(self, env: Any) -> list[Line]:
        return [(SavedEnv(env), ())]

    def begin(self, roots: Sequence[Line], size: int) -> Positions:
        self._lines = [{0: root} for root in roots]
        return Positions.of([self._position(root, is_root=True) for root in roots])

    def expand(self, trees: Array, parents: Array, moves: Array, node: int) -> Positions:
        for tree, parent, move in zip(trees, parents, moves.tolist(), strict=True):
            start, played = self._lines[tree][parent]
            self._lines[tree][node] = start, (*played, move)
        return Positions.of([self._position(self._lines[tree][node]) for tree in trees])

    def _position(self, line: Line, is_root: bool = False) -> Position:
        (start, moves), env, before = line, self._spare, np.zeros(len(self._reader.agents))
        if isinstance(start, SavedEnv):
            env = start.open()
            before += self._paid_before_a_copy
        else:
            env.reset(seed=start)
        rewards = [self._reader.step(env, move) for move in moves]
        return self._reader.read(env, sum(rewards, before) if is_root else rewards[-1])


class BoardSimulator(Simulator):
    """Steps a game from the board kit in compiled code."""

    def __init__(self, game: BoardGame, spaces: Spaces, payoffs: Payoffs) -> None:
        super().__init__(spaces, payoffs)
        self._game = game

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
        obs, rewards = game.observations(roots), np.zeros((len(roots), game.players))
        self._states = np.empty((len(roots), size, roots.shape[1]), np.int32)
        self._states[:, 0] = roots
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


@kernel(boundscheck=True)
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


# The probe takes about a second, so its result is kept for as long as the game is.
_BY_SOURCE: WeakKeyDictionary[EnvSource, Simulator] = WeakKeyDictionary()
_BY_ENV: dict[tuple[int, str], Simulator] = {}
_BY_START: dict[bytes, Simulator] = {}
_MOST_KEPT = 16


def simulator_for_source(source: EnvSource) -> Simulator:
    if source not in _BY_SOURCE:
        if source.differs_by_world:
            raise SettingsError(
                f"search cannot play {source.name}: PerWorld makes its worlds differ"
            )
        spare = as_aec(source.make())
        require_declaration(spare, source.name)
        _BY_SOURCE[source] = _probed(spare, source.name, source.mask)
    return _BY_SOURCE[source]


def simulator_for_env(env: Any, mask: Any = None) -> Simulator:
    """Works on a copy. Envs that are alike once they are reset share a simulator."""
    name = getattr(env, "metadata", {}).get("name") or type(env).__name__
    settings = repr((require_declaration(env, name), mask))
    own = id(env), settings
    if own in _BY_ENV:
        return _BY_ENV[own]
    try:
        spare = SavedEnv(env).open()
    except Exception as error:
        raise SettingsError(
            f"search.act cannot copy {name} ({type(error).__name__}: {error}). Make the env "
            "picklable, or use marl.evaluate, which replays games in place of copying them"
        ) from error
    spare.reset(seed=0)
    key = hashlib.sha256(SavedEnv(spare).identity() + settings.encode()).digest()
    if key not in _BY_START:
        if len(_BY_START) == _MOST_KEPT:
            del _BY_START[next(iter(_BY_START))]
        _BY_START[key] = _probed(spare, name, mask)
    _BY_ENV[own] = _BY_START[key]
    finalize(env, _BY_ENV.pop, own, None)
    return _BY_START[key]


def hides_nothing(env: Any, mask: Any = None) -> bool:
    """Whether the game declares perfect information, and random games do not refute it."""
    if not read_declaration(env).perfect_information:
        return False
    try:
        simulator_for_env(env, mask)
    except SettingsError as refusal:
        return not isinstance(refusal, Refuted)
    return True


def _probed(spare: Any, name: str, mask: Any) -> Simulator:
    spare.reset(seed=0)
    reader = TurnReader(spare, name, mask)
    payoffs = probe(spare, reader)
    if isinstance(spare, BoardFace) and mask is None:
        return BoardSimulator(spare.native, reader.spaces, payoffs)
    return EnvSimulator(spare, reader, payoffs)
