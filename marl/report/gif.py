"""Pictures of policies at play, and GIFs of them."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.text import Text

from marl.data.archive import write_output
from marl.errors import EnvError, SettingsError
from marl.evaluation.arena import Arena
from marl.evaluation.seating import Roster
from marl.sampling.threads import torch_threads
from marl.settings.base import Bounds, convert
from marl.worlds import EnvSource, close_env, env_style

_SIDES = 240, 720
_MAX_PIXELS = 2**30
"""Over all frames, which stay in memory until the file is written."""
_LAST_FRAME_SECONDS = 1.0
_FONT_SIZE, _MARGIN, _PAPER, _INK = 20, 16, "#16181d", "#e6e6e6"


class Frame(NamedTuple):
    picture: np.ndarray[Any, Any] | str
    last: bool
    """Whether it ends an episode."""

    @property
    def usual_fps(self) -> float:
        return 1.0 if isinstance(self.picture, str) else 10.0


def play_frames(
    arena: Arena,
    roster: Roster,
    against: Roster | None = None,
    team: str | None = None,
    *,
    episodes: int = 1,
    greedy: bool = False,
) -> Iterator[Frame]:
    """One frame after each reset and each tick."""
    drawing = replace(arena, source=_rendering(arena.source))
    with contextlib.closing(drawing.open_loop(roster, against, team, greedy=greedy)) as loop:
        while episodes:
            with torch_threads(1):
                loop.tick()
            if (picture := loop.worlds.render(0)) is None:
                raise SettingsError(
                    f"{arena.source.name} draws nothing: its render() must return an RGB array or "
                    "a text"
                )
            last = not loop.episodes.running[0]
            episodes -= last
            yield Frame(picture, last)
    if loop.capped and arena.run.max_ticks is None:
        warnings.warn(f"episodes were cut at {arena.max_ticks} ticks; set max_ticks", stacklevel=2)


def _rendering(source: EnvSource) -> EnvSource:
    """The same env, in the best render mode that returns something."""
    env = source.make()
    if env_style(env) == "native":
        return source
    metadata = getattr(env, "metadata", None) or {}
    modes = metadata.get("render_modes") or metadata.get("render.modes") or ["rgb_array"]
    close_env(env)
    usable = [mode for mode in ("rgb_array", "ansi") if mode in modes]
    if not usable:
        raise SettingsError(f"{source.name} renders only as {modes}, not as rgb_array or ansi")
    if source.args.get("render_mode") in usable:
        return source
    rendering = EnvSource(source, {"render_mode": usable[0]})
    try:
        close_env(rendering.make())
    except SettingsError:  # It takes no render_mode, but may draw all the same.
        return source
    return rendering


def write_gif(
    frames: Iterable[Frame], out: Path, *, fps: float | None = None, size: int | None = None
) -> None:
    """`size` is the longer side in pixels."""
    fps = convert("fps", fps, Annotated[float, Bounds(0.1, 50)] | None)
    size = convert("size", size, Annotated[int, Bounds(16, 4096)] | None)
    images: list[Image.Image] = []
    milliseconds, pixels = [], 0
    for frame in frames:
        image = _image(frame.picture)
        if not isinstance(frame.picture, str):
            image = _resized(image, _scale(max(image.size), size))
        images.append(image.quantize(dither=Image.Dither.NONE))
        seconds = 1 / (fps or frame.usual_fps) + frame.last * _LAST_FRAME_SECONDS
        milliseconds.append(round(100 * seconds) * 10)
        if (pixels := pixels + math.prod(images[-1].size)) > _MAX_PIXELS:
            raise SettingsError(
                f"a GIF of over {len(images):,} such frames is too large; "
                "lower the size, the episodes or max_ticks"
            )
    first, *rest = _on_one_canvas(images, size)
    data = io.BytesIO()
    first.save(data, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    write_output(out, data.getvalue())


def _image(picture: np.ndarray[Any, Any] | str) -> Image.Image:
    if isinstance(picture, str):
        return _text_image(picture)
    pixels = picture[..., 0] if picture.shape[2:] == (1,) else picture
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise EnvError(f"render() must give [height, width, 3], but gave the shape {picture.shape}")
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:
        pixels = pixels * 255.0
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).convert("RGB")


def _text_image(text: str) -> Image.Image:
    plain = Text.from_ansi(text).plain.expandtabs()
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSansMono.ttf")
    font = ImageFont.truetype(path, _FONT_SIZE)
    *_, width, height = ImageDraw.Draw(Image.new("RGB", (1, 1))).textbbox((0, 0), plain, font)
    image = Image.new("RGB", (int(width) + 2 * _MARGIN, int(height) + 2 * _MARGIN), _PAPER)
    ImageDraw.Draw(image).text((_MARGIN, _MARGIN), plain, _INK, font)
    return image


def _scale(side: int, size: int | None) -> float:
    if size is not None:
        return size / side
    return _SIDES[1] / side if side > _SIDES[1] else math.ceil(_SIDES[0] / side)


def _resized(image: Image.Image, scale: float) -> Image.Image:
    width, height = (max(round(side * scale), 1) for side in image.size)
    sharp = scale >= 2 or scale == 1
    return image.resize(
        (width, height), Image.Resampling.NEAREST if sharp else Image.Resampling.BOX
    )


def _on_one_canvas(images: list[Image.Image], size: int | None) -> Iterator[Image.Image]:
    """Text grows as a game goes on, so it can be fitted to the GIF's one size only now."""
    shape = max(image.width for image in images), max(image.height for image in images)
    scale = (size or max(shape)) / max(shape)
    for image in images:
        if image.size == shape and scale == 1:
            yield image
        else:
            canvas = Image.new("RGB", shape, _PAPER)
            canvas.paste(image)
            yield _resized(canvas, scale).quantize(dither=Image.Dither.NONE)
