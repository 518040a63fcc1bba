"""Records seeded episodes as JSON, so that a test fails when the env changes."""

import dataclasses
import enum
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.archive import write_output
from marl.errors import SettingsError, StorageError
from marl.settings.base import suggestion
from marl.testing.checker import require_run_settings
from marl.testing.random_play import SEEDS, RandomPlay
from marl.testing.subject import EnvCopy, Frame, Subject
from marl.testing.values import as_numbers, fingerprint
from marl.worlds.adapters.drivers import plain_id
from marl.worlds.codecs import ActionCodec

_FORMAT, _VERSION = "marl-episode", 2
"""Version 1 holds one episode, with no infos and only the agents that are listed or paid."""
_MAX_LISTED_VALUES = 256

Json = dict[str, Any]


def record_episode(
    env: Any,
    path: str | os.PathLike[str],
    env_args: Mapping[str, Any] | None = None,
    *,
    ticks: int = 200,
    seed: int = 0,
    overwrite: bool = False,
    infos: Iterable[str] = (),
) -> None:
    """Play `ticks` ticks with random legal actions, and write them down.

    That takes as many episodes as it needs; episode n is reset with `seed + n`. `infos` are the
    info keys to record besides the mask and "parent".
    """
    require_run_settings(ticks, seed)
    keys = [infos] if isinstance(infos, str) else list(infos)
    if not all(isinstance(key, str) for key in keys):
        raise SettingsError(f"infos must be keys such as ('energy',), not {infos!r}")
    path = Path(path).expanduser()
    if path.exists() and not overwrite:
        raise StorageError(f"{path} exists; pass overwrite=True to record it anew")
    seen: set[str] = set()
    with Subject(env, env_args).open() as run:
        lines = []
        for tick in _record(run, int(ticks), int(seed), ["parent", *keys]):
            lines.append(json.dumps(tick))
            for info in run.frame.infos.values():
                if isinstance(info, Mapping):
                    seen.update(map(str, info))
                    for key in keys:
                        _require_comparable(key, info.get(key))
    if absent := [key for key in keys if key not in seen]:
        hint = suggestion(absent[0], seen) or f"; the keys were {sorted(seen)}"
        raise SettingsError(f"no info of these {ticks:,} ticks had the key {absent[0]!r}{hint}")
    header = json.dumps(
        {"format": _FORMAT, "version": _VERSION, "seed": int(seed), "infos": ["parent", *keys]}
    )
    text = "\n".join([header, *lines, json.dumps({"ticks": len(lines)}), ""])
    write_output(path, text.encode())


def assert_same_episode(
    env: Any,
    path: str | os.PathLike[str],
    env_args: Mapping[str, Any] | None = None,
    *,
    tolerance: float = 1e-6,
) -> None:
    """Replay a recording's seed and actions, and assert that the env answers as it did.

    Agents, observations, masks, rewards, flags and the recorded info keys are compared.
    `tolerance` is both relative and absolute. An array of over 256 values is kept as a hash and
    must be exact.
    """
    __tracebackhide__ = True
    if not tolerance >= 0:
        raise SettingsError(f"tolerance must be at least 0, not {tolerance!r}")
    header, ticks = _read(Path(path).expanduser())
    subject = Subject(env, env_args)
    with subject.open() as run:
        seed, tick = header["seed"], -1
        run.reset(seed)
        for recorded in ticks:
            tick += 1
            if "reset" in recorded:
                seed, tick = recorded["reset"], 0
                run.reset(seed)
            now = _describe(run.frame, header.get("infos"))
            difference = _difference(recorded["agents"], now, tolerance, "")
            if difference is None and "actions" in recorded:
                difference = _replay(run, recorded["actions"])
            if difference is not None:
                raise AssertionError(
                    f"{subject.name} differs from {path} at tick {tick} (seed {seed}): "
                    f"{difference}\nIf that is meant, record it again with overwrite=True."
                )


def _record(run: EnvCopy, ticks: int, seed: int, keys: Sequence[str]) -> Iterator[Json]:
    """Each line is given while its tick is the run's frame."""
    random_play = RandomPlay(seed)
    frame = run.reset(seed)
    opening: Json = {}
    for _ in range(ticks):
        if not frame.running:
            yield {"agents": _describe(frame, keys)}
            seed = (seed + 1) % SEEDS
            frame, opening = run.reset(seed), {"reset": seed}
        stored = {}
        for agent in frame.wanted:
            space = run.spaces[agent][1]
            action = random_play.action(agent, space, frame.mask(agent))
            stored[_key(agent)] = ActionCodec(space).from_env([action])[0].tolist()
        yield opening | {"agents": _describe(frame, keys), "actions": stored}
        # The env gets the stored form, so that rounding cannot differ in the replay.
        frame, opening = run.step(_decode(run, stored)), {}
    yield {"agents": _describe(frame, keys)}


def _decode(run: EnvCopy, stored: Json) -> dict[Any, Any]:
    actions = {}
    for agent in run.frame.wanted:
        space = run.spaces[agent][1]
        (actions[agent],) = ActionCodec(space).to_env(np.array([stored[_key(agent)]]))
        if not space.contains(actions[agent]):
            raise ValueError(f"{actions[agent]!r} is outside {space}")
    return actions


def _replay(run: EnvCopy, stored: Json) -> str | None:
    try:
        actions = _decode(run, stored)
    except (LookupError, ValueError, TypeError) as error:
        return f"the recorded actions no longer fit ({error!r})"
    run.step(actions)
    return None


def _key(agent: Any) -> str:
    return repr(plain_id(agent))


def _describe(frame: Frame, keys: Sequence[str] | None) -> Json:
    """With no `keys`, as version 1 did."""
    states = dict.fromkeys(frame.rewards, "absent") | dict.fromkeys(frame.living, "waits")
    states |= dict.fromkeys(frame.actors, "acts") | frame.flagged
    if keys is not None:
        states = dict.fromkeys(frame.unlisted, "absent") | states
        states |= {agent: f"{states[agent]}, listed twice" for agent in frame.repeated}
        for agent in frame.lingering:
            states[agent] = f"{frame.flagged.get(agent)}, still listed"
    described = {}
    for agent, state in states.items():
        info = frame.infos.get(agent)
        described[_key(agent)] = {
            "state": state,
            "reward": _plain(frame.rewards.get(agent, 0)),
            "observation": _plain(frame.obs.get(agent)),
            "mask": _plain(frame.mask(agent)),
        } | {
            f"info {key!r}": _plain(info[key])
            for key in keys or ()
            if isinstance(info, Mapping) and info.get(key) is not None
        }
    return described


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    array = None if isinstance(value, tuple) else as_numbers(value)
    if array is not None:
        return array.tolist() if array.size <= _MAX_LISTED_VALUES else f"hash {fingerprint(array)}"
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    if isinstance(value, set | frozenset):
        return {type(value).__name__: sorted(map(_plain, value), key=json.dumps)}
    if fields := _fields(value):
        return {type(value).__name__: _plain(fields)}
    return value if isinstance(value, str | None) else f"hash {fingerprint(value)}"


def _fields(value: Any) -> Json:
    """Those that a dataclass compares. Any other value has none."""
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return {}
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}


def _require_comparable(key: str, value: Any) -> None:
    parts: Iterable[Any] = ()
    if isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif isinstance(value, np.ndarray):
        parts = value.flat if value.dtype == object else ()
    elif named := value if isinstance(value, Mapping) else _fields(value):
        parts = named.values()
    elif _plain(value) == f"hash {type(value).__name__}":
        raise SettingsError(
            f"the info {key!r} holds a value of type {type(value).__name__}, which a recording "
            "cannot compare; use numbers, text, containers or dataclasses, or leave the key out"
        )
    for part in parts:
        _require_comparable(key, part)


def _difference(old: Any, new: Any, tolerance: float, where: str) -> str | None:
    if isinstance(new, dict) and [old] == [f"hash {kind}" for kind in new]:
        return None  # Earlier recordings hold only the type's name for a set or a dataclass.
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return f"{where} had {len(old)} entries and now has {len(new)}"
        old, new = ({f"[{index}]": part for index, part in enumerate(side)} for side in (old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            place = f"{where} {key}" if where else f"agent {key}"
            if key not in old or key not in new:
                return f"{place} is {'new' if key in new else 'gone'}"
            if found := _difference(old[key], new[key], tolerance, place):
                return found
        return None
    if old == new:
        return None
    numbers = isinstance(old, int | float) and isinstance(new, int | float)
    if numbers and np.isclose(new, old, tolerance, tolerance, equal_nan=True):
        return None
    return f"{where} was {old!r} and is now {new!r}"


def _read(path: Path) -> tuple[Json, list[Json]]:
    try:
        lines = filter(str.strip, path.read_text("utf-8-sig").splitlines())
        header, *ticks, footer = map(json.loads, lines)
        known, version = header["format"] == _FORMAT, header["version"]
    except FileNotFoundError:
        raise StorageError(f"there is no recording {path}; make it with record_episode") from None
    except UnicodeDecodeError:
        raise StorageError(f"the recording {path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise StorageError(f"{path} is not a readable recording: {error}") from error
    if not known or version not in (1, _VERSION):
        raise StorageError(
            f"{path} is {header['format']!r} version {version!r}, but this marl reads "
            f"{_FORMAT!r} versions 1 to {_VERSION}"
        )
    whole = ticks and footer == {"ticks": len(ticks)} and isinstance(header.get("seed"), int)
    if not whole or not all(isinstance(tick, dict) and "agents" in tick for tick in ticks):
        raise StorageError(f"the recording {path} is damaged or cut short")
    return header, ticks
