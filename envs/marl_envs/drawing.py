"""Drawing for the grid envs: a board of cells under a status bar."""

from functools import lru_cache
from typing import Final, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
Place = tuple[float, float]
Shape = Literal["circle", "triangle", "square", "diamond", "ring", "cross", "dot", "castle"]

INK: Final = (236, 238, 242)
DIM: Final = (140, 147, 162)
NIGHT: Final = (18, 20, 27)

_BOARD_PIXELS = 640
_LARGEST_CELL = 36
_NARROWEST = 460
_BAR = 58
_MARGIN = 10
_OVERSAMPLE = 4


class Canvas:
    """A frame whose size depends only on the shape of the ground, [rows, columns, 3]."""

    def __init__(self, ground: NDArray[np.uint8]) -> None:
        rows, columns, _ = ground.shape
        self.cell = max(1, min(_LARGEST_CELL, _BOARD_PIXELS // max(rows, columns) + 1))
        board = ground.repeat(self.cell, axis=0).repeat(self.cell, axis=1)
        self.width = max(_NARROWEST, board.shape[1] + 2 * _MARGIN)
        self._left = (self.width - board.shape[1]) // 2
        self._image = Image.new("RGB", (self.width, _BAR + board.shape[0] + _MARGIN), NIGHT)
        self._image.paste(Image.fromarray(board), (self._left, _BAR))
        self._pen = ImageDraw.Draw(self._image)

    def stamp(self, x: float, y: float, shape: Shape, colour: Colour, scale: float = 1.0) -> None:
        """Draw a shape in the middle of a cell, or between cells."""
        span = max(1, scale)
        corner = self._corner(x - (span - 1) / 2, y - (span - 1) / 2)
        self._stamp(*corner, shape, colour, round(span * self.cell), scale / span)

    def label(self, x: int, y: int, text: str) -> None:
        """Write in the middle of a cell, if cells are large enough to read it."""
        if self.cell >= 12:
            left, top = self._corner(x, y)
            middle = left + self.cell / 2, top + self.cell / 2
            self._pen.text(middle, text, INK, _font(self.cell // 2), "mm")

    def gauge(self, x: float, y: float, share: float, colour: Colour) -> None:
        """Draw a bar along the foot of a cell, if cells are large enough to show one."""
        if self.cell < 12:
            return
        left, top = self._corner(x, y + 1)
        left, length = left + self.cell // 6, self.cell * 2 // 3
        for part, fill in ((1.0, NIGHT), (share, colour)):
            self._pen.rectangle((left, top - 3, left + round(length * part), top - 2), fill)

    def link(self, start: Place, end: Place, colour: Colour) -> None:
        """Draw a line from the middle of one cell towards another, two thirds of the way."""
        (x, y), (far_x, far_y) = self._corner(*start), self._corner(*end)
        middle = self.cell / 2
        points = [(x + middle, y + middle)]
        points.append(((x + 2 * far_x) / 3 + middle, (y + 2 * far_y) / 3 + middle))
        self._pen.line(points, colour, max(1, self.cell // 12))

    def headline(self, left: tuple[str, Colour], middle: str, right: tuple[str, Colour]) -> None:
        self._pen.text((_MARGIN, 19), left[0], left[1], _font(20), "lm")
        self._pen.text((self.width // 2, 19), middle, DIM, _font(14), "mm")
        self._pen.text((self.width - _MARGIN, 19), right[0], right[1], _font(20), "rm")

    def legend(self, *items: tuple[Shape, Colour, str]) -> None:
        widths = [32 + round(_font(12).getlength(label)) for _, _, label in items]
        left = (self.width - sum(widths)) // 2 + 6
        for (shape, colour, label), width in zip(items, widths, strict=True):
            self._stamp(left, 36, shape, colour, 16, 1.0)
            self._pen.text((left + 19, 44), label, DIM, _font(12), "lm")
            left += width

    def pixels(self) -> NDArray[np.uint8]:
        return np.array(self._image)

    def _corner(self, x: float, y: float) -> tuple[int, int]:
        return self._left + round(x * self.cell), _BAR + round(y * self.cell)

    def _stamp(
        self, left: int, top: int, shape: Shape, colour: Colour, size: int, scale: float
    ) -> None:
        self._image.paste(colour, (left, top), _stencil(shape, size, round(scale, 1)))


@lru_cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@lru_cache(maxsize=256)
def _stencil(shape: Shape, size: int, scale: float) -> Image.Image:
    """The shape as a smooth mask. Cells of a pixel or two are filled, or nothing would show."""
    if size <= 2:
        return Image.new("L", (size, size), 0 if shape in ("ring", "cross", "dot") else 255)
    full = size * _OVERSAMPLE
    image = Image.new("L", (full, full))
    pen = ImageDraw.Draw(image)
    middle, radius = full / 2, full * scale * 0.36

    def box(factor: float) -> list[float]:
        return [middle + sign * radius * factor for sign in (-1, -1, 1, 1)]

    if shape == "circle":
        pen.ellipse(box(0.95), 255)
    elif shape == "dot":
        pen.ellipse(box(0.3), 255)
    elif shape == "ring":
        pen.ellipse(box(1.35), outline=255, width=max(2, full // 16))
    elif shape == "cross":
        low, _, high, _ = box(0.75)
        for line in ((low, low, high, high), (low, high, high, low)):
            pen.line(line, 255, max(2, full // 9))
    elif shape == "castle":
        low, _, high, _ = box(1.0)
        fifth = (high - low) / 5
        pen.rectangle(box(1.0), 255)
        for gap in (1, 3):
            pen.rectangle((low + gap * fifth, low, low + (gap + 1) * fifth, low + fifth), 0)
        pen.rounded_rectangle(
            (middle - fifth * 0.7, high - 2 * fifth, middle + fifth * 0.7, full), fifth, 0
        )
    elif shape == "triangle":
        pen.regular_polygon((middle, middle + radius * 0.25, radius * 1.25), 3, fill=255)
    else:
        turn = 45 if shape == "diamond" else 0
        pen.regular_polygon((middle, middle, radius * 1.18), 4, rotation=turn, fill=255)
    return image.reduce(_OVERSAMPLE)
