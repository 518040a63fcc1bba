"""Records one seeded episode as JSON, so that a test fails when the env changes."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.archive import write_atomically, writing
from marl.errors import SettingsError, StorageError
from marl.testing.checker import require_run_settings
from marl.testing.random_play import RandomPlay
from marl.testing.subject import Frame, Run, Subject
from marl.testing.values import as_numbers, fingerprint
from marl.worlds.adapters.drivers import plain_id
from marl.worlds.codecs import ActionCodec

_FORMAT, _VERSION = "marl-episode", 1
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
) -> None:
    """Play one episode of at most `ticks` ticks with random legal actions, and write it down."""
    require_run_settings(ticks, seed)
    path = Path(path)
    if path.exists() and not overwrite:
        raise StorageError(f"{path} exists; pass overwrite=True to record it anew")
    with Subject(env, env_args).open() as run:
        lines = [json.dumps(tick) for tick in _record(run, int(ticks), int(seed))]
    header = json.dumps({"format": _FORMAT, "version": _VERSION, "seed": int(seed)})
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    text = "\n".join([header, *lines, json.dumps({"ticks": len(lines)}), ""])
    write_atomically(path, text.encode())


def assert_same_episode(
    env: Any,
    path: str | os.PathLike[str],
    env_args: Mapping[str, Any] | None = None,
    *,
    tolerance: float = 1e-6,
) -> None:
    """Replay a recording's seed and actions, and assert that the env answers as it did.

    Agents, observations, masks, rewards and flags are compared; other infos are not. `tolerance`
    is both relative and absolute. An array of over 256 values is kept as a hash and must be exact.
    """
    __tracebackhide__ = True
    if not tolerance >= 0:
        raise SettingsError(f"tolerance must be at least 0, not {tolerance!r}")
    seed, ticks = _read(Path(path))
    subject = Subject(env, env_args)
    with subject.open() as run:
        run.reset(seed)
        for tick, recorded in enumerate(ticks):
            difference = _difference(recorded["agents"], _describe(run.frame), tolerance, "")
            if difference is None and "actions" in recorded:
                difference = _replay(run, recorded["actions"])
            if difference is not None:
                raise AssertionError(
                    f"{subject.name} differs from {path} at tick {tick} (seed {seed}): "
                    f"{difference}\nIf that is meant, record it again with overwrite=True."
                )


def _record(run: Run, ticks: int, seed: int) -> Iterator[Json]:
    random_play = RandomPlay(seed)
    frame = run.reset(seed)
    for _ in range(ticks):
        actions, stored = {}, {}
        for agent in run.frame.wanted:
            space = run.spaces[agent][1]
            mask = frame.mask(agent)
            actions[agent] = random_play.action(agent, space, mask)
            stored[_key(agent)] = ActionCodec(space).from_env([actions[agent]])[0].tolist()
        # The env gets the stored form, so that rounding cannot differ in the replay.
        yield {"agents": _describe(frame), "actions": stored}
        frame = run.step(_decode(run, stored))
        if not frame.running:
            break
    yield {"agents": _describe(frame)}


def _decode(run: Run, stored: Json) -> dict[Any, Any]:
    actions = {}
    for agent in run.frame.wanted:
        space = run.spaces[agent][1]
        (actions[agent],) = ActionCodec(space).to_env(np.array([stored[_key(agent)]]))
        if not space.contains(actions[agent]):
            raise ValueError(f"{actions[agent]!r} is outside {space}")
    return actions


def _replay(run: Run, stored: Json) -> str | None:
    try:
        actions = _decode(run, stored)
    except (LookupError, ValueError, TypeError) as error:
        return f"the recorded actions no longer fit ({error!r})"
    run.step(actions)
    return None


def _key(agent: Any) -> str:
    return repr(plain_id(agent))


def _describe(frame: Frame) -> Json:
    states = dict.fromkeys(frame.rewards, "absent") | dict.fromkeys(frame.living, "waits")
    states |= dict.fromkeys(frame.actors, "acts") | frame.flagged
    return {
        _key(agent): {
            "state": state,
            "reward": _plain(frame.rewards.get(agent, 0)),
            "observation": _plain(frame.obs.get(agent)),
            "mask": _plain(frame.mask(agent)),
        }
        for agent, state in states.items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    array = None if isinstance(value, tuple) else as_numbers(value)
    if array is not None:
        return array.tolist() if array.size <= _MAX_LISTED_VALUES else f"hash {fingerprint(array)}"
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    return value if isinstance(value, str | None) else f"hash {fingerprint(value)}"


def _difference(old: Any, new: Any, tolerance: float, where: str) -> str | None:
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


def _read(path: Path) -> tuple[int, list[Json]]:
    try:
        header, *ticks, footer = (json.loads(line) for line in path.read_text().splitlines())
        known, version = header["format"] == _FORMAT, header["version"]
    except FileNotFoundError:
        raise StorageError(f"there is no recording {path}; make it with record_episode") from None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise StorageError(f"{path} is not a readable recording: {error}") from error
    if not known or version != _VERSION:
        raise StorageError(
            f"{path} is {header['format']!r} version {version!r}, but this marl reads "
            f"{_FORMAT!r} version {_VERSION}"
        )
    whole = ticks and footer == {"ticks": len(ticks)} and isinstance(header.get("seed"), int)
    if not whole or not all(isinstance(tick, dict) and "agents" in tick for tick in ticks):
        raise StorageError(f"the recording {path} is damaged or cut short")
    return header["seed"], ticks
