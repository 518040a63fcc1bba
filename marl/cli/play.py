"""marl play."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing, suppress
from functools import cache
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

from marl.cli.commands import PersonPlays
from marl.cli.playing import open_player
from marl.errors import SettingsError
from marl.evaluation.player import Player
from marl.imitation.recorder import recording
from marl.policies.patterns import is_board
from marl.policies.policy import Policy
from marl.runs.playable import Playable
from marl.search.actor import Search
from marl.search.simulators import hides_nothing
from marl.search.turns import has_ended
from marl.settings.base import suggestion
from marl.terminal import number, printable
from marl.worlds import EnvSource, Spaces, env_style
from marl.worlds.masks import LooseMaskReader
from marl.worlds.styles import game_method
from marl_envs import NativeEnv, as_pettingzoo

_QUIT = ("q", "quit", "exit")
_NUMBER = re.compile(r"[+-]?\d{1,9}")
_VERDICTS = {"won": "You win", "lost": "You lose", "drew": "A draw", None: "The game is over"}


def run_play(options: PersonPlays) -> int:
    opponent = open_player(options.run, options)
    env = _turn_based(opponent.source)
    with closing(env if options.record is None else _recorder(env, opponent, options)) as stepped:
        stepped.reset(seed=options.seed)
        _Game(env, opponent, options).play(stepped.step)
    return 0


def _recorder(env: Any, opponent: Playable, options: PersonPlays) -> Any:
    person = cache(lambda: _chosen_agent(env, options.as_))  # Known only after the reset.
    source, arena = opponent.source, opponent.arena()
    return recording(
        env,
        source,
        options.record,
        lambda agent: "person" if agent == person() else f"({opponent.roster.name})",
        source.mask and source.mask.given,
        teams=arena.teams,
        outcome=arena.outcome,
        max_ticks=arena.run.max_ticks,
    )


def _turn_based(source: EnvSource) -> Any:
    """With a text rendering, if it has one."""
    env = source.make()
    if isinstance(env, NativeEnv):
        env = as_pettingzoo(env, "ansi" if "ansi" in env.render_modes else None)
    elif "ansi" in getattr(env, "metadata", {}).get("render_modes", ()):
        with suppress(SettingsError):  # It takes no render_mode, so its text is all that it draws.
            env, plain = source.make(render_mode="ansi"), env
            plain.close()
    if env_style(env) != "aec":
        raise SettingsError(f"marl play needs a turn-based game, and {source.name} is not one")
    return env


class _Game:
    def __init__(self, env: Any, opponent: Playable, options: PersonPlays) -> None:
        self._env, self._arena = env, opponent.arena(options.seed)
        self._roster, self._simulations = opponent.roster, options.simulations
        self._mask = cast(Any, opponent.source.mask)
        self._masks = LooseMaskReader(self._mask, env)
        self._person = _chosen_agent(env, options.as_)
        if not isinstance(space := env.action_space(self._person), Discrete):
            raise SettingsError(f"marl play needs Discrete actions, not {space}")
        self._player = Player(
            self._roster, greedy=options.greedy, seed=options.seed, env=env, mask=self._mask
        )
        # Otherwise the env's own text, and the others' moves, might give away what is hidden.
        self._all_is_public = hides_nothing(env, self._mask)
        self._action_name = game_method(env, "action_name")
        self._searches: dict[Hashable, Search] = {}

    def play(self, step: Callable[[Any], None]) -> None:
        env, totals = self._env, dict.fromkeys(self._env.agents, 0.0)
        if self._simulations:  # So that a game that cannot be searched is refused at once.
            for agent in [agent for agent in env.agents if agent != self._person][:1]:
                self._search(agent).act(env, mask=self._mask)
        what = "a move" if self._action_name else "the number of a move"
        print(f"You are {printable(self._person)}. Type {what}, or q to stop.")
        last_view, ticks, withheld = None, 0, []
        while env.agents:
            agent = env.agent_selection
            obs, reward, _, _, info = env.last()
            if has_ended(env, agent):
                last_view = self._view(obs) if agent == self._person else last_view
                self._player.act({}, ended=[agent])
                step(None)
                continue
            if ticks == self._arena.run.max_ticks:
                print(f"The game was stopped after {ticks:,} moves, its limit.")
                break
            if agent == self._person:
                print(f"\n{self._view(obs)}")
                if (move := self._ask(obs, info)) is None:
                    print("The game was stopped.")
                    return
            else:
                move = self._reply(agent, obs, info, reward)
                told = f"{printable(agent)} plays {self._move_name(agent, move)}."
                print(told if self._all_is_public else f"{printable(agent)} moves.")
                withheld += [] if self._all_is_public else [told]
            step(move)
            ticks += 1
            for paid, amount in env.rewards.items():
                totals[paid] = totals.get(paid, 0.0) + float(amount)
        print(f"\n{last_view}" if last_view else "")
        if withheld:
            print("The others' moves were:", *withheld)
        results = self._arena.judge(env, totals, ticks=ticks, cut=bool(env.agents))
        scores = ", ".join(f"{printable(agent)} {number(total)}" for agent, total in totals.items())
        print(f"{_VERDICTS[results.get(self._person)]}. Scores: {scores}.")

    def _reply(self, agent: Hashable, obs: Any, info: Any, reward: float) -> Any:
        if self._simulations:
            return self._search(agent).act(self._env, mask=self._mask)
        return self._player.act({agent: obs}, {agent: info}, {agent: reward})[agent]

    def _search(self, agent: Hashable) -> Search:
        if agent not in self._searches:
            team = self._arena.layout.team_of(agent)
            name = self._roster.policy_name(agent, team, self._spaces(agent))
            if not isinstance(policy := self._roster.get(name or ""), Policy):
                raise SettingsError(f"there is no network for {agent!r} to search with")
            self._searches[agent] = Search(policy, self._simulations)
        return self._searches[agent]

    def _spaces(self, agent: Hashable) -> Spaces:
        return Spaces(self._env.observation_space(agent), self._env.action_space(agent))

    def _move_name(self, agent: Hashable, move: Any) -> str:
        return printable(self._action_name(agent, move) if self._action_name else move).strip()

    def _view(self, obs: Any) -> str:
        env, text = self._env, None
        if observation_text := game_method(env, "observation_text"):
            text = observation_text(self._person)
        elif self._all_is_public and "ansi" in env.metadata.get("render_modes", ()):
            text = env.render()
        if isinstance(text, str):
            return "\n".join(map(printable, text.splitlines()))
        space = env.observation_space(self._person)
        if isinstance(obs, Mapping) and "observation" in obs:
            obs, space = obs["observation"], getattr(space, "spaces", {}).get("observation", space)
        if is_board(space) and space.shape[2] == 2:
            return _two_planes(np.asarray(obs, np.int64), int(env.action_space(self._person).n))
        return f"You observe:\n{obs}"

    def _ask(self, obs: Any, info: Any) -> int | None:
        """A legal move, or None if the person leaves."""
        person, codec = self._person, self._spaces(self._person).action
        (mask,) = codec.pack_masks([self._masks.mask(codec, person, obs, {person: info})])
        names = {move: self._move_name(person, move) for move in codec.to_env(np.flatnonzero(mask))}
        uses = Counter(names.values())
        moves = {
            name if name and uses[name] == 1 else f"{name}#{move}": move
            for move, name in names.items()
        }
        listed = (", " if self._action_name else " ").join(moves)
        while True:
            try:
                typed = input(f"Legal moves: {listed}\nYour move: ").strip()
            except EOFError:
                print()
                return None
            except UnicodeDecodeError:
                typed = "?"
            if (move := _typed_move(typed, moves)) is not None or typed.lower() in _QUIT:
                return move
            print(f"{typed[:40]!r} is not a legal move. Try again, or type q to stop.")


def _typed_move(typed: str, moves: Mapping[str, int]) -> int | None:
    """By its name, in any case that leaves no doubt, or else by its number."""
    alike = [name for name in moves if name.casefold() == typed.casefold()]
    if typed in moves or len(alike) == 1:
        return moves[typed if typed in moves else alike[0]]
    # Where names are other numbers than the moves' own, a wrong name must not pass for a move.
    renumbered = any(_NUMBER.fullmatch(name) and int(name) != move for name, move in moves.items())
    if _NUMBER.fullmatch(typed) and int(typed) in moves.values() and not renumbered:
        return int(typed)
    return None


def _two_planes(board: NDArray[np.int64], moves: int) -> str:
    """The first plane, usually one's own pieces, as X, and the second as O."""
    rows, columns, _ = board.shape
    marks = np.array(list(".XO#"))[board @ (1, 2)]
    if moves == rows * columns:
        marks = np.where(marks == ".", np.arange(moves).reshape(rows, columns).astype(str), marks)
    elif moves == columns:
        marks = np.vstack([marks, np.arange(moves).astype(str)])
    return "\n".join(" ".join(f"{mark:>2}" for mark in line) for line in marks)


def _chosen_agent(env: Any, name: str | None) -> Hashable:
    agents: dict[str, Hashable] = {str(agent): agent for agent in env.agents}
    if name is not None and name not in agents:
        hint = suggestion(name, agents)
        raise SettingsError(f"--as must be one of {', '.join(agents)}, not {name!r}{hint}")
    return agents[str(env.agent_selection) if name is None else name]
