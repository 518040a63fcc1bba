"""From a sweep's arguments to the checked settings of each of its runs."""

import hashlib
import itertools
import math
import os
import re
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.league.matchmaking import parse_matchmaker
from marl.runs.config_file import config_text
from marl.runs.config_reading import MAPPINGS, ConfigFile
from marl.runs.plan import Plan, make_plan
from marl.settings.base import Settings, Whole, convert, field_values, from_numpy
from marl.settings.encoding import Unstored, decode, encode, is_whole
from marl.settings.per_world import PerWorld
from marl.settings.variables import variables_of
from marl.worlds.workers.serialization import dumps

MAX_RUNS = 10_000
CHOSEN = "(chosen for the game)"
_REFUSED = {"seed": "give --seeds (seeds=) instead", "out": "each run gets a folder of its own"}


@dataclass(frozen=True)
class PlannedRun:
    """One run of a sweep, as sweep.json records it."""

    name: str
    """Its folder, inside the sweep's."""
    env: str
    varied: dict[str, str]
    """The label of each varied value."""
    seed: int
    settings: dict[str, str]
    """All that it resolved to, by dotted name."""
    steps: int
    cores: int
    values: dict[str, Any]
    """The varied values, encoded."""
    earlier_defaults: bool = False
    """Whether it has the defaults of the earlier release that began the sweep."""


class Grid:
    def __init__(
        self, env: Any, seeds: Any, vary: Mapping[str, Any], league: bool, fixed: Mapping[str, Any]
    ) -> None:
        self._league, self._fixed = league, dict(fixed)
        self._files: dict[Any, ConfigFile] = {}
        self.defaults: dict[str, dict[str, Any]] = {}
        """By a run's name, settings for it that the sweep's arguments override."""
        self._axes = _axes(env, convert("vary", vary, dict[str, Any]), fixed)
        listed = [*seeds] if isinstance(seeds, Iterable) and not isinstance(seeds, str) else seeds
        seeds = convert("seeds", listed, tuple[Whole, ...])
        if not seeds or len(set(seeds)) < len(seeds):
            raise SettingsError(f"seeds takes one or more different seeds, not {seeds}")
        if (count := len(seeds) * math.prod(map(len, self._axes.values()))) > MAX_RUNS:
            raise SettingsError(f"this sweep has {count:,} runs, and the most is {MAX_RUNS:,}")
        combinations: dict[str, list[PlannedRun]] = {}
        for labels in itertools.product(*self._axes.values()):
            runs = self._planned_runs(dict(zip(self._axes, labels, strict=True)), seeds)
            if (same := combinations.setdefault(str(runs[0].settings), runs)) is not runs:
                raise SettingsError(
                    f"{words(same[0].varied)} and {words(runs[0].varied)} are the same settings"
                )
        # Seed by seed, so that a sweep that is under way already compares every combination.
        self.runs = [t for row in zip(*combinations.values(), strict=True) for t in row]
        self.job(self.runs[0])

    def job(self, planned: PlannedRun) -> bytes:
        """What a run's process needs to make its plan."""
        given = self._given(self._values(planned.varied)) | {"seed": planned.seed}
        given = self.defaults.get(planned.name, {}) | given
        remedy = "Create such objects inside the env's factory"
        return dumps(
            (given, self._league), "the settings cannot be sent to a run's process", remedy
        )

    def settings_for(self, earlier: PlannedRun) -> dict[str, str]:
        """What this sweep would resolve to with the varied values of an earlier one's run."""
        if earlier.varied.keys() - {"env"} != self._axes.keys() - {"env"}:
            raise SettingsError(f"this sweep varies {', '.join(self._axes) or 'nothing'}")
        values = {}
        for key, label in earlier.varied.items():
            try:
                axis = self._axes.get(key, {})
                values[key] = axis[label] if label in axis else decode(earlier.values[key])
            except Unstored:
                raise SettingsError(f"this sweep does not list {key}={label}") from None
        with warnings.catch_warnings(action="ignore"):
            plan = make_plan(self._given(values), self._league)
        return _settings(plan) | {"seed": str(earlier.seed)}

    def _values(self, varied: Mapping[str, str]) -> dict[str, Any]:
        return {key: self._axes[key][label] for key, label in varied.items()}

    def _given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(self._fixed)
        for key, value in values.items():
            name, dot, argument = key.partition(".")
            if name in ("env_arg", "env_args"):  # The flag's name, and the keyword's.
                key, value = "env_args", {argument: value} if dot else value
            joins = key in MAPPINGS and all(isinstance(v, Mapping) for v in (value, given.get(key)))
            # In `assign` and `teams` the first pattern that matches wins.
            given[key] = {**value, **given[key], **value} if joins else value
        if (path := given.get("config")) is not None:
            # Read once, so that an edit during the sweep cannot reach its later runs.
            given["config"] = self._files[path] = self._files.get(path) or ConfigFile.read(path)
        return given

    def _planned_runs(self, varied: dict[str, str], seeds: Iterable[int]) -> list[PlannedRun]:
        values = self._values(varied)
        try:
            plan = make_plan(self._given(values), self._league)
            if isinstance(plan.run_config.matchmaking, str):
                parse_matchmaker(plan.run_config.matchmaking)
        except SettingsError as error:
            raise SettingsError(f"with {words(varied)}: {error}" if varied else error) from None
        if self._league and "mains" in varied and "matchmaking" not in plan.arguments:
            warnings.warn(
                "the matchmaking that is chosen for a game may differ between one main and "
                "several; give --matchmaking to vary mains alone",
                stacklevel=1,
            )
        run, settings = plan.run_config.run, _settings(plan)
        folder = "/".join(_folder_name(key, label) for key, label in varied.items())
        return [
            PlannedRun(
                f"{folder}/seed={seed}".lstrip("/"),
                varied.get("env") or _label(plan.run_config.env),
                varied,
                seed,
                settings | {"seed": str(seed)},
                run.steps,
                max(run.ranks * run.threads, run.workers),
                {key: encode(value) for key, value in values.items()},
            )
            for seed in seeds
        ]


def _axes(env: Any, vary: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each varied setting's values by label, the env first."""
    for key in _REFUSED.keys() & {*vary, *fixed}:
        raise SettingsError(f"a sweep cannot set or vary {key}; {_REFUSED[key]}")
    axes = {}
    for key, values in vary.items():
        if key in fixed and key not in MAPPINGS:
            raise SettingsError(f"{key} is given twice; put all its values in one list")
        axes[key] = _by_label(key, values)
    envs = [] if env is None else [*env] if isinstance(env, list | tuple) else [env]
    by_label = (_by_label("env", envs) if envs else {}) | axes.pop("env", {})
    return ({"env": by_label} if by_label else {}) | dict(sorted(axes.items()))


def _by_label(key: str, values: Any) -> dict[str, Any]:
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else [*values]
    if not listed:
        raise SettingsError(f"vary must give {key} a list of values, not {values!r:.100}")
    if isinstance(values, Mapping):
        return {str(label): value for label, value in values.items()}
    labelled = {_label(value): from_numpy(value) for value in listed}
    if len(labelled) < len(listed):
        raise SettingsError(
            f"two values of {key} have the same name; drop one, or give them in a dict by label"
        )
    return labelled


def words(varied: Mapping[str, str]) -> str:
    return " ".join(f"{key}={label}" for key, label in varied.items())


def _label(value: Any) -> str:
    """A value as a flag would spell it, or else a name for it."""
    value = from_numpy(value)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_label, value))}]"
    if isinstance(value, str | int | float | os.PathLike | PerWorld) or (
        isinstance(value, Settings) and "__str__" in vars(type(value))
    ):
        return str(value)
    if (name := getattr(value, "__name__", "<>")).isidentifier() or isinstance(value, ModuleType):
        return name
    return f"{name.strip('<>') or type(value).__name__}-{_digest(_content(value))}"


def _folder_name(key: str, label: str) -> str:
    """Safe on any file system. It depends on nothing else, so that a sweep can gain values."""
    text = f"{key}={label}"
    safe = re.sub(r"[^a-z0-9=._+-]+", "-", f"{key[:30]}={label[-30:]}".lower()).strip(".-")
    return safe if safe == text else f"{safe}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]


def _settings(plan: Plan) -> dict[str, str]:
    """All that tells one experiment from another."""
    table = tomllib.loads(config_text(plan.run_config))
    unstored = {name.partition(".")[0] for name in table.pop("unstored", ())}
    settings = _flat(table)
    if unstored - plan.arguments.keys():  # An algorithm's table has the algorithm's name.
        unstored.add("algo")
    for name, value in plan.arguments.items():
        holds_players = name in ("policies", "opponents", "eval_against", "hooks")
        if name in unstored or (holds_players and not is_whole(encode(value))):
            settings[f"{name} (object)"] = _digest(_content(value))
    # The plan has stand-ins for these, until the run itself has looked at the env.
    return settings | {name: CHOSEN for name in ("algo", "num_envs") if name not in plan.arguments}


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if nested else {prefix + key: repr(value)}
    # The first pattern that matches wins, so their order is a setting too.
    ordered = prefix in ("assign.", "teams.") and len(table) > 1
    return flat | ({f"{prefix}(order)": repr([*table])} if ordered else {})


def _content(value: Any, depth: int = 8) -> str:
    """Text that is the same for equal objects in any process, which a pickle is not."""
    if isinstance(value, type | ModuleType) or not depth:
        return str(getattr(value, "__name__", type(value).__name__))
    parts: Iterable[Any]
    if hasattr(value, "detach") and hasattr(value, "numpy"):  # A torch tensor.
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, FunctionType):
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, *variables_of(value)
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, Settings):
        parts = field_values(value).items()
    elif hasattr(value, "state_dict") and hasattr(value, "parameters"):  # A network.
        parts = value.state_dict().items()
    elif isinstance(value, set | frozenset):
        parts = sorted(_content(item, depth - 1) for item in value)
    elif isinstance(value, Mapping):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple | np.ndarray):
        parts = value
    elif getattr(value, "__dict__", None):
        parts = vars(value).items()
    else:
        return re.sub(r" at 0x\w+", "", repr(value))
    # A function's globals can lead on through a whole library, so it uses up more of the depth.
    deeper = depth - (min(depth, 3) if isinstance(value, FunctionType) else 1)
    return f"{type(value).__name__}({','.join(_content(part, deeper) for part in parts)})"
