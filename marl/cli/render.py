"""marl render and marl export, which write a player's play or its policy to a file."""

import shlex
import time
from collections.abc import Iterable
from typing import Any

from marl.cli.commands import Export, Render
from marl.cli.output import show
from marl.cli.playing import open_player
from marl.errors import SettingsError
from marl.report.gif import Frame
from marl_envs.window import Window


def run_render(options: Render) -> int:
    player = open_player(options.run, options)
    play: dict[str, Any] = {
        name: getattr(options, name) for name in ("episodes", "against", "seed", "greedy")
    }
    if options.window:
        _watch(player.frames(**play), player.source.name, options.fps)
    else:
        show(f"Wrote {player.render(options.out, fps=options.fps, size=options.size, **play)}")
    return 0


def _watch(frames: Iterable[Frame], title: str, fps: float | None) -> None:
    """Until the play ends or the window is closed. Text is printed instead."""
    from matplotlib import pyplot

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
