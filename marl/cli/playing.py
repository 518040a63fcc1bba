"""Opening the player that a command names; marl render and marl export, which write it out."""

import shlex
import time
from collections.abc import Iterable
from typing import Any

from marl.cli.commands import Export, Open, Play, Render
from marl.cli.flags import env_args
from marl.cli.output import show
from marl.errors import SettingsError
from marl.runs.playable import Playable
from marl.runs.run import Run
from marl.runs.stored_players import locate
from marl.settings.net import own_net


def open_player(name: str, options: Open) -> Playable:
    """A run, or any other player if the options name an env or need none."""
    given: dict[str, Any] = {"trust": options.trust, "net": options.net and own_net(options.net)}
    if isinstance(options, Play):
        given |= options.pick("env", "mask", "outcome", "max_ticks")
        given["env_args"] = env_args(options.env_arg)
    if not is_run(name) and (locate(name) or given.get("env") or ":" in name or name == "random"):
        return Playable(name, **given)
    return Run(name, options.checkpoint, **given)


def is_run(name: str) -> bool:
    return (place := locate(name)) is not None and place.run is not None


def run_render(options: Render) -> int:
    player = open_player(options.run, options)
    play = options.pick("episodes", "against", "seed", "greedy")
    if options.window:
        _watch(player.frames(**play), player.source.name, options.fps)
    else:
        show(f"Wrote {player.render(options.out, fps=options.fps, size=options.size, **play)}")
    return 0


def _watch(frames: Iterable[Any], title: str, fps: float | None) -> None:
    """Until the play ends or the window is closed. Text is printed instead."""
    from matplotlib import pyplot

    from marl_envs.window import Window

    window, opened = None, False
    for frame in frames:
        window = window or Window(title, fps or frame.usual_fps)
        if isinstance(frame.picture, str):
            print(frame.picture, end="\n\n", flush=True)
            time.sleep(1 / (fps or frame.usual_fps))
            continue
        if pyplot.get_backend().lower() == "agg":
            raise SettingsError("there is no display to open a window on; leave out --window")
        if opened and not pyplot.get_fignums():
            return
        window.show(frame.picture)
        opened = True
    if window:
        window.close()


def run_export(options: Export) -> int:
    player = open_player(options.run, options)
    out = shlex.quote(str(player.export(options.out, options.policy)))
    name = options.policy or next(iter(player.policies))
    show(f"Wrote {name} to {out}. In onnxruntime it plays as it does in marl.")
    return 0
