"""The "human" render mode."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Window:
    """Shows pictures in a matplotlib window that opens on first use, and prints text."""

    def __init__(self, title: str, frames_per_second: float) -> None:
        self._title = title
        self._pause = 1 / frames_per_second
        self._image: Any = None

    def show(self, frame: NDArray[np.uint8] | str) -> None:
        if isinstance(frame, str):
            print(frame)
            return
        from matplotlib import pyplot  # slow to import

        if self._image is None:
            axes = pyplot.figure(self._title).add_axes((0, 0, 1, 1))
            axes.set_axis_off()
            self._image = axes.imshow(frame)
        self._image.set_data(frame)
        pyplot.pause(self._pause)

    def close(self) -> None:
        if self._image is not None:
            from matplotlib import pyplot

            pyplot.close(self._image.figure)
            self._image = None
