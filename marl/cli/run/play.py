"""marl play."""

import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

from marl.cli.commands import PersonPlays
from marl.cli.stored_run import StoredRun
from marl.errors import SettingsError
from marl.policies.patterns import is_board
from marl.policies.policy import Policy
from marl.report.markup import printable
from marl.sampling.assigners import family, sole_name
from marl.sampling.player import Player
from marl.search.actor import Search
from marl.search.simulators import simulator_for_env
from marl.search.turns import has_ended
from marl.settings.base import suggestion
from marl.terminal import number
from marl.worlds import EnvSource, Spaces, env_style
from marl.worlds.masks import LooseMaskReader
from marl_envs import NativeEnv, as_pettingzoo
from marl_envs.boards import BoardGame

_QUIT = ("q", "quit", "exit")


def run(options: PersonPlays) -> int:
    stored = StoredRun(options.run, options)
    source = stored.source
    env = _turn_based(source)
    try:
        env.reset(seed=options.seed)
        game = _Game(env, source, stored, options)
        game.play()
    finally:
        env.close()
    return 0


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
    def __init__(
        self, env: Any, source: EnvSource, stored: StoredRun, options: PersonPlays
    ) -> None:
        self._env, self._stored, self._simulations = env, stored, options.simulations
        self._mask = cast(Any, source.mask)
        self._masks = LooseMaskReader(self._mask, env)
        self._person = _chosen_agent(env, options.as_)
        if not isinstance(space := env.action_space(self._person), Discrete):
            raise SettingsError(f"marl play needs Discrete actions, not {space}")
        self._player = Player(
            stored.policies,
            stored.assign,
            greedy=options.greedy,
            seed=options.seed,
            env=env,
            mask=self._mask,
        )
        self._shows_text = "ansi" in env.metadata.get("render_modes", ()) and self._all_is_public()
        self._searches: dict[Hashable, Search] = {}

    def _all_is_public(self) -> bool:
        """If not, the env's own text might show the other players' cards."""
        if isinstance(getattr(self._env, "native", None), BoardGame):
            return True
        try:
            simulator_for_env(self._env, self._mask)
        except SettingsError:
            return False
        return True

    def play(self) -> None:
        env, totals = self._env, dict.fromkeys(self._env.agents, 0.0)
        if self._simulations:  # So that a game that cannot be searched is refused at once.
            for agent in [agent for agent in env.agents if agent != self._person][:1]:
                self._search(agent).act(env, mask=self._mask)
        print(f"You are {printable(self._person)}. Type the number of a move, or q to stop.")
        last_view, ticks = None, 0
        while env.agents:
            agent = env.agent_selection
            obs, reward, _, _, info = env.last()
            if has_ended(env, agent):
                last_view = self._view(obs) if agent == self._person else last_view
                self._player.act({}, ended=[agent])
                env.step(None)
                continue
            if (ticks := ticks + 1) > (self._stored.max_ticks or ticks):
                print(f"The game was stopped after {ticks - 1:,} moves, its limit.")
                return
            if agent == self._person:
                print(f"\n{self._view(obs)}")
                if (move := self._ask(obs, info)) is None:
                    print("The game was stopped.")
                    return
            else:
                move = self._reply(agent, obs, info, reward)
                print(f"{printable(agent)} plays {move}.")
            env.step(move)
            for paid, amount in env.rewards.items():
                totals[paid] = totals.get(paid, 0.0) + float(amount)
        print(f"\n{last_view}" if last_view else "")
        print(_verdict(totals, self._person))

    def _reply(self, agent: Hashable, obs: Any, info: Any, reward: float) -> Any:
        if self._simulations:
            return self._search(agent).act(self._env, mask=self._mask)
        return self._player.act({agent: obs}, {agent: info}, {agent: reward})[agent]

    def _search(self, agent: Hashable) -> Search:
        if agent not in self._searches:
            policies = self._stored.policies
            name = sole_name(policies) or self._stored.policy_of(agent)
            own = [
                p for key, p in policies.items() if family(key) == name and isinstance(p, Policy)
            ]
            if not own:
                raise SettingsError(f"the run has no network for {agent!r} to search with")
            self._searches[agent] = Search(own[0], self._simulations)
        return self._searches[agent]

    def _view(self, obs: Any) -> str:
        env = self._env
        if self._shows_text and isinstance(text := env.render(), str):
            return "\n".join(map(printable, text.splitlines()))
        space = env.observation_space(self._person)
        if isinstance(obs, Mapping) and "observation" in obs:
            obs, space = obs["observation"], getattr(space, "spaces", {}).get("observation", space)
        if is_board(space) and space.shape[2] == 2:
            return _two_planes(np.asarray(obs, np.int64), int(env.action_space(self._person).n))
        return f"You observe:\n{obs}"

    def _ask(self, obs: Any, info: Any) -> int | None:
        """A legal move, or None if the person leaves."""
        env, person = self._env, self._person
        codec = Spaces(env.observation_space(person), env.action_space(person)).action
        (mask,) = codec.pack_masks([self._masks.mask(codec, person, obs, {person: info})])
        legal = codec.to_env(np.flatnonzero(mask))
        while True:
            try:
                typed = input(f"Legal moves: {' '.join(map(str, legal))}\nYour move: ").strip()
            except EOFError:
                print()
                return None
            except UnicodeDecodeError:
                typed = "?"
            if typed.lower() in _QUIT:
                return None
            if re.fullmatch(r"[+-]?\d{1,9}", typed) and int(typed) in legal:
                return int(typed)
            print(f"{typed[:40]!r} is not a legal move. Try again, or type q to stop.")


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


def _verdict(totals: Mapping[Hashable, float], person: Hashable) -> str:
    scores = ", ".join(f"{printable(agent)} {number(total)}" for agent, total in totals.items())
    rival = max((total for agent, total in totals.items() if agent != person), default=None)
    if rival is None:
        return f"The game is over. Scores: {scores}."
    lead = totals[person] - rival
    return f"{'You win' if lead > 0 else 'You lose' if lead < 0 else 'A draw'}. Scores: {scores}."
