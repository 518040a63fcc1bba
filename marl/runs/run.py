"""`marl.Run`: a stored run, with all that is needed to play, measure and show it."""

import base64
import html
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from marl.errors import SettingsError
from marl.evaluation.arena import Arena
from marl.evaluation.evaluate import Evaluation, evaluate, teams_against
from marl.evaluation.players import as_policies, as_roster, env_bots, name_players
from marl.evaluation.referee import Outcome
from marl.evaluation.seating import Roster
from marl.league.stored_pool import pool_from_tree
from marl.policies.policy import Policy
from marl.policies.store import PolicyStore, allow_code_of
from marl.runs.checkpoint_files import BEST
from marl.runs.checkpoints import Which
from marl.runs.metric_lines import each_update
from marl.runs.stored_players import Place, locate, read_player, stored_roster
from marl.runs.trust import admit
from marl.settings.base import Count, Whole, convert, field_values, suggestion
from marl.settings.encoding import completed_fields, why_undecodable
from marl.settings.net import NetLike, as_nets
from marl.settings.own_code import import_code
from marl.settings.per_policy import Naming, each
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, Mask

if TYPE_CHECKING:
    from marl.evaluation.best_response.result import BestResponse
    from marl.league.matches import Standings
    from marl.report.gif import Frame

AnyPath = str | os.PathLike[str]
_FLAGS = {"env": "--env", "env_args": "--env-arg", "mask": "--mask", "outcome": "--outcome"}


class ShownPath(type(Path())):  # type: ignore[misc]
    """The path of a GIF or a report, which a notebook shows inline."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        if not self.is_file():
            return {}
        if self.suffix.lower() == ".gif":
            data = base64.b64encode(self.read_bytes()).decode()
            return {"image/gif": data, "text/html": f'<img src="data:image/gif;base64,{data}">'}
        if self.suffix.lower() in (".html", ".htm"):
            page = html.escape(self.read_text("utf-8"))
            frame = f'<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'
            return {"text/html": frame}
        return {}


class Playable:
    """A player in any form, on an env. The commands that take a run take a bot through this."""

    _is_league_at_home = False

    def __init__(
        self,
        player: Any,
        *,
        trust: bool = False,
        max_ticks: int | None = None,
        net: NetLike | Mapping[str, NetLike] | None = None,
        **settings: Any,
    ) -> None:
        self._player, self._trust = player, convert("trust", trust, bool)
        self._max_ticks: int | None = convert("max_ticks", max_ticks, Count | None)
        self._net = None if net is None else as_nets(net)
        self._settings = {name: value for name, value in settings.items() if value is not None}
        if isinstance(outcome := self._settings.get("outcome"), str):
            self._settings["outcome"] = import_code(outcome)

    def _setting(self, name: str) -> Any:
        if name == "env" and name not in self._settings:
            raise SettingsError(f"{self._player} is no run, so name the env to play with --env")
        return self._settings.get(name)

    @cached_property
    def source(self) -> EnvSource:
        """The env with its arguments and its mask. Every function that takes `env` takes it."""
        return EnvSource(*map(self._setting, ("env", "env_args", "mask")))

    @cached_property
    def roster(self) -> Roster:
        """The policies, with the rule that seats them."""
        source = self.source if "env" in self._settings else None
        return as_roster(self._player, source, trust=self._trust, net=self._net)

    @property
    def _seated(self) -> Roster:
        """On a league's own env, a team that had no learner gets none, as in training."""
        return replace(self.roster, strict=True) if self._is_league_at_home else self.roster

    @property
    def policies(self) -> dict[str, Policy]:
        """The networks by name. Of a league, the first main player of each side."""
        return {name: policy for name, policy in self.roster.items() if isinstance(policy, Policy)}

    def _conditions(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a game, with the run's own wherever none is given."""
        given = {name: value for name, value in options.items() if value is not None}
        own = {"teams": self.roster.teams, "inherit": self.roster.inherit}
        own |= {} if "outcome" in given else {"outcome": self._setting("outcome")}
        return own | {"max_ticks": self._max_ticks} | given

    def arena(self, seed: int = 0, *, judged: bool = True) -> Arena:
        """One world of the env, with the run's teams, tick cap and, if `judged`, its outcome."""
        inherit, outcome = self.roster.inherit, self._setting("outcome") if judged else None
        run = RunSettings(num_envs=1, seed=seed, max_ticks=self._max_ticks, inherit=inherit)
        return Arena(source=self.source, run=run, teams=self.roster.teams, outcome=outcome)

    def _opponent(self, player: Any) -> Roster:
        return as_roster(player, self.source, argument="against", trust=self._trust)

    def evaluate(self, episodes: int = 100, against: Any = None, **options: Any) -> Evaluation:
        """As `marl.evaluate`, whose options it takes. `against` is a player in any form."""
        opponent = None if against is None else self._opponent(against)
        conditions = self._conditions(options)
        return evaluate(
            self.source, self._seated, against=opponent, episodes=episodes, **conditions
        )

    def exploit(self, **options: Any) -> "BestResponse":
        """As `marl.exploit`, whose options it takes."""
        from marl.evaluation.best_response.exploit import exploit

        return exploit(self.source, self._seated, **self._conditions(options))

    def frames(
        self, episodes: int = 1, against: Any = None, *, seed: int = 0, greedy: bool = False
    ) -> "Iterator[Frame]":
        """A picture or a text after each reset and each tick, as `render` draws them."""
        from marl.report.gif import play_frames

        arena, opponent, team = self.arena(seed, judged=False), None, None
        if against is not None:
            opponent = self._opponent(against).without_fixed()
            if not (teams := self.roster.own_teams(arena.layout)):
                raise SettingsError(f"{self._player} can play no team of {self.source.name}")
            team = teams_against(arena, opponent, teams)[0]
        episodes, greedy = convert("episodes", episodes, Count), convert("greedy", greedy, bool)
        return play_frames(arena, self._seated, opponent, team, episodes=episodes, greedy=greedy)

    def render(
        self,
        path: AnyPath | None = None,
        *,
        episodes: int = 1,
        against: Any = None,
        seed: int = 0,
        greedy: bool = False,
        fps: float | None = None,
        size: int | None = None,
    ) -> Path:
        """Write a GIF, by default play.gif in the run's folder. A notebook shows what this returns.

        With `against`, the run plays its first team. `size` is the longer side in pixels.
        """
        from marl.report.gif import write_gif

        out = self._output(path, "play.gif")
        if out.suffix.lower() != ".gif":
            raise SettingsError(f"the file to write must be named like play.gif, not {str(out)!r}")
        write_gif(self.frames(episodes, against, seed=seed, greedy=greedy), out, fps=fps, size=size)
        return ShownPath(out)

    def export(self, path: AnyPath | None = None, policy: str | None = None) -> Path:
        """Write a network as ONNX, by default as policy.onnx in the run's folder."""
        from marl.policies.exporting.onnx_file import export

        networks = self.policies
        name = policy or next(iter(networks), "")
        if name not in networks or (policy is None and len(networks) > 1):
            hint = suggestion(name, networks) if policy else ""
            raise SettingsError(
                f"{self._player} has the networks {list(networks)}; name one with --policy{hint}"
            )
        # One default name for several networks would write each over the last.
        out = self._output(path, "policy.onnx", has_default=len(networks) == 1)
        # A mask function is never called, so it does not matter if that could not be stored.
        mask = self._settings.get("mask", (lambda obs: None) if isinstance(self, Run) else None)
        export(networks[name], out, mask=mask)
        return out

    def _output(self, path: AnyPath | None, name: str, has_default: bool = True) -> Path:
        place = locate(self._player) if isinstance(self._player, str | os.PathLike) else None
        if path is not None:
            return Path(path).expanduser()
        if has_default and place and place.run and not place.store:
            return place.run / name
        raise SettingsError(f"give --out, as in --out {name}, or in Python the path to write")

    def tournament(
        self,
        *others: Any,
        snapshots: int = 0,
        random: bool = True,
        bots: bool = True,
        **options: Any,
    ) -> "Standings":
        """Rate it among other players, on its env. Takes the options of `marl.league.tournament`.

        Random play and the env's bots enter too, as do `snapshots` of each Run's own, spread from
        its first to its last.
        """
        from marl.league.matches import tournament

        snapshots = convert("snapshots", snapshots, Whole)
        # The first player is rated 0.
        players: dict[str, Any] = {"random": self._opponent("random")} if random else {}
        for name, bot in env_bots(self.source).items() if bots else ():
            players[name if name == "bots" else f"bot/{name}"] = bot
        entered = [self, *others]
        for name, player in zip(_distinct_names(entered, players), entered, strict=True):
            players[name] = self._opponent(player)
            if isinstance(player, Run):
                player._check_same_env(self)
                players |= player._snapshots(name, snapshots) if snapshots else {}
        return tournament(self.source, players, **self._conditions(options))


class Run(Playable):
    """A run's folder, RUN/best, or a snapshot as RUN/pool/NAME.

    It plays as it was trained: on its env, with its arguments, mask, teams, tick cap and outcome.
    The other arguments replace those, or give again what could not be stored, such as a lambda or
    the bots in `policies`. A run from elsewhere that names any code needs `trust=True`.
    """

    def __init__(
        self,
        path: AnyPath,
        checkpoint: Which = "newest",
        *,
        trust: bool = False,
        env: Any = None,
        env_args: Mapping[str, Any] | None = None,
        mask: Mask | None = None,
        net: NetLike | Mapping[str, NetLike] | None = None,
        policies: Mapping[str, Any] | None = None,
        assign: Naming | None = None,
        teams: Naming | None = None,
        outcome: Outcome | str | None = None,
        max_ticks: int | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise SettingsError(f"path must be a run's folder, not {path!r:.100}")
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        rules = {"env": env, "mask": mask, "assign": assign, "teams": teams, "outcome": outcome}
        super().__init__(whole, trust=trust, max_ticks=max_ticks, net=net, **rules)
        best = convert("checkpoint", checkpoint, Which) == "best"
        place = locate(whole)
        if place is None or place.run is None:
            place = Place(whole)  # Reading it says what is wrong.
        assert place.run is not None
        self.path: Path = place.run
        """The run's folder."""
        if best and not (place.best or place.store):
            place, self._player = place._replace(best=True), whole / BEST
        self._checkpoint = read_player(place)
        self._is_league_at_home = "pool" in self._checkpoint.state and not (place.store or env)
        self._bots, given = policies or {}, self._settings
        admit(self._checkpoint, path, self._trust, given | {"net": self._net})
        env_args = convert("env_args", env_args or {}, dict[str, Any])
        again = {"env_args": env_args, "net": self._net}
        self._settings = completed_fields(self._checkpoint.run_config, again) | given
        if "env_args" in self._settings:
            self._settings["env_args"] |= env_args
        self._max_ticks = self._max_ticks or self._setting("run").max_ticks

    def __repr__(self) -> str:
        return f"Run({str(self._player)!r})"

    def _repr_png_(self) -> bytes | None:
        """The curves, for a notebook."""
        from marl.report.curves import curves_png

        return curves_png(self.path)

    def _setting(self, name: str) -> Any:
        if name in self._settings:
            return self._settings[name]
        why = why_undecodable(self._checkpoint.run_config[name])
        flag = f"{_FLAGS[name]}, or in Python " if name in _FLAGS else ""
        raise SettingsError(
            f"the {name} of {self.path} has a function or an object that cannot be stored"
            f"{f' ({why})' if why else ''}; give it again with {flag}marl.Run(..., {name}=...)"
        )

    @cached_property
    def roster(self) -> Roster:
        """The policies, with the rule that seats them."""
        for rule in ("assign", "teams"):
            self._setting(rule)  # Nobody may be seated without it.
        name = "/".join([self.path.name, *self._player.relative_to(self.path).parts])
        bots = as_policies(self._bots, trust=self._trust) if self._bots else {}
        if unknown := [bot for bot in bots if bot not in self._networks.fixed]:
            raise SettingsError(
                f"policies has {unknown[0]!r}, but it only replaces what the run was trained "
                f"beside: {sorted(self._networks.fixed)}"
            )
        policies, reference = {**self._networks, **bots}, str(self._player)
        return replace(self._networks, policies=policies, name=name, reference=reference)

    @cached_property
    def _networks(self) -> Roster:
        """Apart from `roster`, as the networks can be had even where its functions are lost."""
        roster = stored_roster(self._checkpoint, self.path, self._settings, self._net, self._trust)
        used = [vars(policy.net) for policy in roster.values() if isinstance(policy, Policy)]
        if self._net and not any(
            own[part] is not None and own[part] is getattr(lent, part)
            for own in used
            for lent in each(self._net)
            for part in ("encoder", "network")
        ):
            warnings.warn(
                f"--net is unused: {self.path} keeps its stored networks, and none has own code of "
                "that kind",
                stacklevel=2,
            )
        return roster

    @property
    def policies(self) -> dict[str, Policy]:
        """The networks by name. Of a league, the first main player of each side."""
        return {name: each for name, each in self._networks.items() if isinstance(each, Policy)}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of its Trainer or League, less any that could not be stored."""
        settings = {name: value for name, value in self._settings.items() if value is not None}
        for group in ("run", "league"):
            settings |= field_values(settings.pop(group)) if group in settings else {}
        return settings | {"max_ticks": self._max_ticks}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each update so far, as `train` returns one."""
        return list(each_update(self.path))

    def report(self, path: AnyPath | None = None, **options: Any) -> Path:
        """As `marl.report.write_report`. A notebook shows what this returns."""
        from marl.report import write_report

        return ShownPath(write_report(self.path, path, **options))

    def _check_same_env(self, host: Playable) -> None:
        env, env_args = self._setting("env"), self._settings.get("env_args", {})
        if env != host._setting("env"):
            raise SettingsError(
                f"{host._player} was trained on {host._setting('env')}, but {self.path} on {env}; "
                "name the env to play on with --env"
            )
        if repr(sorted(env_args.items())) != repr(
            sorted((host._setting("env_args") or {}).items())
        ):
            warnings.warn(
                f"{self.path} was trained with the env_args {env_args}, but plays with "
                f"{host._setting('env_args')}",
                stacklevel=3,
            )

    def _snapshots(self, name: str, count: int) -> dict[str, tuple[PolicyStore, list[str]]]:
        """Of each side's first main, or of each evolved policy's ancestors."""
        folder = "ancestors" if (self.path / "ancestors").is_dir() else "pool"
        if folder == "pool" and "pool" not in self._checkpoint.state:
            warnings.warn(f"{self.path} is not a league, so it has no snapshots", stacklevel=3)
            return {}
        store = PolicyStore(self.path / folder, net=self._net, trust=self._trust)
        allow_code_of(store, self._networks.values())
        lines: dict[str, list[str]] = {}
        if folder == "ancestors":
            for ancestor in store:
                lines.setdefault(ancestor.rpartition("@")[0], []).append(ancestor)
        else:
            pool = pool_from_tree(self._checkpoint.state["pool"])
            for side in pool.layout.sides:
                players = pool.side(side).players
                lines[side] = [p.name for p in players if p.line == "main" and p.name in store]
        chosen = [snapshot for line in lines.values() for snapshot in _evenly(line, count)]
        return {f"{name}/{folder}": (store, chosen)}


def _distinct_names(players: Sequence[Any], taken: Mapping[str, Any]) -> list[str]:
    names = name_players([p._player if isinstance(p, Playable) else p for p in players])
    return [f"{name} (given)" if name in taken else name for name in names]


def _evenly(names: Sequence[str], count: int) -> list[str]:
    places = np.linspace(0, len(names) - 1, min(count, len(names))).round().astype(int)
    return [names[place] for place in places]
