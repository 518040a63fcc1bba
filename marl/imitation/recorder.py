"""`marl.Recorder`: keeps the games of the user's own loop.

The user steps the env, and the ordinary tick loop follows one step behind, on a stand-in that
repeats what the env said. So lives begin and end exactly as they do in training.
"""

import copy
import os
import secrets
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from marl.data.batch import Array
from marl.data.observations import Observations
from marl.errors import SettingsError
from marl.imitation.game_files import as_folder
from marl.imitation.game_writer import GameWriter, stored_settings
from marl.policies.actor import Actor
from marl.sampling.actor_table import ActorTable, Controller
from marl.sampling.assigners import Births, PolicyAssigner
from marl.sampling.episodes import Episodes
from marl.sampling.naming import check_naming, chosen_name
from marl.sampling.rollout_loop import RolloutLoop
from marl.search.turns import has_ended, is_over
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource, Mask, Spaces, env_style, open_worlds
from marl.worlds.styles import is_env, unwrapped
from marl.worlds.values import copy_value
from marl_envs import as_pettingzoo

_UNNAMED = "player"
_MOST_BYTES_HELD = 2**28
"""A longer game is written in pieces, as it may never end."""
_BYTES_BESIDE_OBSERVATION = 2048
_BOOKS = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos")


class Recorder:
    """Wraps a PettingZoo env, parallel or AEC, and adds each game to the folder `out` as it ends.

    `env` is an env object, or anything that `marl.evaluate` takes, which a clone then knows as its
    env. `player` says who plays: a name, glob patterns of ids with names, or a function of the id.
    `reset` and `close` keep a game that is not over, with its lives truncated.
    """

    env: Any

    def __new__(
        cls,
        env: Any,
        out: str | os.PathLike[str],
        *,
        player: str | Naming = _UNNAMED,
        env_args: Mapping[str, Any] | None = None,
        mask: Mask | None = None,
    ) -> Any:
        if is_env(env) and not isinstance(env, type):
            if env_args:
                raise SettingsError("the env is made already, so it takes no env_args")
            return recording(env, None, out, player, mask)
        source = EnvSource(env, env_args, mask)
        return recording(source.make(), source, out, player, source.mask and source.mask.given)


def recording(
    env: Any, source: EnvSource | None, out: object, player: str | Naming, mask: Any, **rules: Any
) -> Any:
    """A Recorder around an env object that `source` made."""
    env = as_pettingzoo(env) if env_style(env) == "native" else env
    kinds = {"parallel": _ParallelRecorder, "aec": _TurnRecorder}
    if (style := env_style(env)) not in kinds:
        raise SettingsError(
            f"a Recorder wraps PettingZoo envs, and {type(env).__name__} is not one; "
            "marl.record takes every kind"
        )
    naming = {"*": player} if isinstance(player, str) else player
    check_naming(naming, "player")
    writer = GameWriter(as_folder(out, "out"), stored_settings(source, mask=mask, **rules))
    recorder: Any = object.__new__(kinds[style])
    recorder.env = env
    recorder._follower = _Follower(recorder._make_stand_in(), writer, naming, mask)
    return recorder


class _Recording(Recorder):
    _follower: "_Follower"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """`Recorder.__new__` has done it all."""

    def close(self) -> None:
        try:
            self._end_game()
        finally:
            self.env.close()

    def _end_game(self) -> None:
        self._follower.stop()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A player that looks ahead on a copy must not add its trial moves to the games."""
        return copy.deepcopy(self.env, memo)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _ParallelRecorder(_Recording, BaseParallelWrapper):  # type: ignore[misc]
    def _make_stand_in(self) -> Any:
        self._stand_in = _LastResult(self.env)
        return self._stand_in

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self._end_game()
        self._stand_in.result = self.env.reset(seed=seed, **_given(options))
        self._follower.start(seed)
        return self._stand_in.result

    def step(self, actions: Any) -> Any:
        self._follower.choose(actions)
        self._stand_in.result = self.env.step(actions)
        self._follower.tick()
        return self._stand_in.result


class _TurnRecorder(_Recording, BaseWrapper):  # type: ignore[misc]
    """A tick is a live move and the dead steps after it, so it waits for the user to make them."""

    _behind = False

    def _make_stand_in(self) -> Any:
        self._stand_in = _PastTurns(self.env)
        return self._stand_in

    def observe(self, agent: Hashable) -> Any:
        return self._stand_in.observe_now(agent)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._end_game()
        self.env.reset(seed=seed, **_given(options))
        self._stand_in.observed = {}
        self._follower.start(seed)

    def step(self, action: Any) -> None:
        env, follower = self.env, self._follower
        if self._dead_agents_turn():
            if self._behind:
                self._stand_in.keep_turn()
        elif env.agents:
            if not follower.running:  # Agents were born after all had ended.
                follower.start(None)
            follower.choose({env.agent_selection: action})
        live = bool(env.agents) and not self._dead_agents_turn()
        env.step(action)
        self._stand_in.observed, self._behind = {}, self._behind or live
        # Many loops leave a game as soon as everyone has ended, and make no dead steps.
        if self._behind and (is_over(env) or not self._dead_agents_turn()):
            self._behind = False
            follower.tick()
            while follower.running and not follower.has_movers:  # An id has just come back.
                follower.tick()
            self._stand_in.turns.clear()

    def _dead_agents_turn(self) -> bool:
        return bool(self.env.agents) and has_ended(self.env, self.env.agent_selection)

    def _end_game(self) -> None:
        for _ in list(self.env.agents) if self._behind else ():
            if self._behind:
                self.step(None)
        self._behind = False
        super()._end_game()


def _given(options: Any) -> dict[str, Any]:
    """Not every env's `reset` takes options."""
    return {} if options is None else {"options": options}


class _LastResult(BaseParallelWrapper):  # type: ignore[misc]
    result: Any = None

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        return self.result

    def step(self, actions: Any) -> Any:
        return self.result


class _PastTurns(BaseWrapper):  # type: ignore[misc]
    """Shows the env as it was at each dead step that the user has made, and then as it is."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.turns: deque[dict[str, Any]] = deque()
        self.observed: dict[Hashable, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return self.turns[0][name] if name in _BOOKS and self.turns else super().__getattr__(name)

    def keep_turn(self) -> None:
        turn = {name: copy_value(getattr(self.env, name)) for name in _BOOKS}
        mover = turn["agent_selection"]
        self.turns.append(turn | {"observed": {mover: copy_value(self.observe_now(mover))}})

    def observe_now(self, agent: Hashable) -> Any:
        """Once a turn, so that the record holds the very noise that the player saw."""
        if agent not in self.observed:
            self.observed[agent] = self.env.observe(agent)
        return self.observed[agent]

    def observe(self, agent: Hashable) -> Any:
        earlier = self.turns[0]["observed"] if self.turns else {}
        return earlier[agent] if agent in earlier else self.observe_now(agent)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.turns.clear()

    def step(self, action: Any) -> None:
        if action is None and self.turns:
            self.turns.popleft()


class _Follower:
    """A tick loop for each game."""

    def __init__(self, stand_in: Any, writer: GameWriter, naming: Naming, mask: Any) -> None:
        def make() -> Any:
            return stand_in

        make.__name__ = type(unwrapped(stand_in)).__name__
        self._worlds = open_worlds(EnvSource(make, mask=mask), 1, infos=True)
        self._writer, self._naming, self._actor = writer, naming, _UsersActions()
        self._loop: RolloutLoop | None = None

    @property
    def running(self) -> bool:
        return self._loop is not None

    @property
    def has_movers(self) -> bool:
        return bool(self._loop and self._loop.movers)

    def start(self, seed: int | None) -> None:
        self._loop = RolloutLoop(
            self._worlds,
            _UsersEpisode(secrets.randbits(31) if seed is None else int(seed) % 2**63),
            lambda loop: _UsersPlayers(loop.actors, self._actor, self._naming),
            keep_ids=True,
        )
        self._loop.actors.records_all = True
        self.tick()

    def choose(self, actions: Mapping[Any, Any]) -> None:
        """Before the env steps, so that an action that is refused leaves the game as it was."""
        self._actor.chosen = {}
        for seen in (movers.seen for movers in self._loop.movers) if self._loop else ():
            for agent in seen.agent:
                if agent not in actions:
                    raise SettingsError(
                        f"agent {agent!r} must act, but step() got no action for it"
                    )
                try:
                    self._actor.chosen[agent] = seen.spaces.action.from_env([actions[agent]])
                except ValueError as error:
                    raise SettingsError(f"the action of agent {agent!r} {error}") from None

    def tick(self) -> None:
        if (loop := self._loop) is None:
            return
        try:
            self._writer.tick(loop)
        except BaseException:
            self._loop = None  # Lives and rows may be out of step, so this game is left out.
            raise
        row = max((spaces.obs.dtype.itemsize for spaces in self._worlds.kinds), default=0)
        if not loop.episodes.running[0]:
            self.stop()
        elif loop.closed * (row + _BYTES_BESIDE_OBSERVATION) > _MOST_BYTES_HELD:
            self._writer.write_all(loop, goes_on=True)

    def stop(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            self._writer.write_all(loop, goes_on=False)


class _UsersEpisode(Episodes):
    """So that an error names the seed that the user gave."""

    def __init__(self, seed: int) -> None:
        super().__init__(1, 0, 1, seed)

    def start(self, worlds: Array) -> Array:
        super().start(worlds)
        return self.seeds(worlds, 0)

    def seeds(self, worlds: Array, numbers: Array | int) -> Array:
        return np.full(len(worlds), self.seed)


class _UsersActions(Actor):
    checked = False
    chosen: dict[Hashable, Array]

    def decide(
        self, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> Mapping[str, Array]:
        return {"action": np.concatenate([self.chosen[agent] for agent in seen.agent])}


class _UsersPlayers(PolicyAssigner):
    reads_ids = reads_results = True

    def __init__(self, actors: ActorTable, actor: Actor, naming: Naming) -> None:
        super().__init__(actors)
        self._actor, self._naming = actor, naming
        self._controllers: dict[tuple[str, Spaces], Controller] = {}

    def controller_of(self, name: str, spaces: Spaces) -> Controller:
        if (name, spaces) not in self._controllers:
            self._controllers[name, spaces] = self.actors.add(name, self._actor, spaces)
        return self._controllers[name, spaces]

    def controllers(self, births: Births) -> Array:
        names = [chosen_name(self._naming, agent, "player") or _UNNAMED for agent in births.agents]
        numbers = [self.controller_of(name, births.spaces).number for name in names]
        return np.array(numbers)[births.who]
