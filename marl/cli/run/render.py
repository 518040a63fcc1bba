"""marl render."""

import time
from collections.abc import Iterable
from pathlib import Path

from marl.cli.commands import Render
from marl.cli.output import show
from marl.cli.stored_run import StoredRun
from marl.errors import SettingsError
from marl.report.gif import Frame, play_frames, write_gif
from marl_envs.window import Window


def run(options: Render) -> int:
    out = Path(options.out or Path(options.run, "play.gif")).expanduser()
    if out.suffix.lower() != ".gif":
        raise SettingsError(f"--out must name a .gif file, not {options.out!r}")
    stored = StoredRun(options.run, options)
    frames = play_frames(
        stored.source,
        stored.policies,
        stored.assign,
        episodes=options.episodes,
        seed=options.seed,
        greedy=options.greedy,
        max_ticks=stored.max_ticks,
        inherit=stored.inherit,
    )
    if options.window:
        _watch(frames, stored.env, options.fps)
    else:
        count = write_gif(frames, out, fps=options.fps, size=options.size)
        show(f"Wrote {count:,} frames to {out}")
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
