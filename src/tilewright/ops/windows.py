"""The arithmetic of a convolution's or a pooling's window."""

from typing import Any, NamedTuple


class Window(NamedTuple):
    """How the filter moves along one axis of the image."""

    stride: int
    padding: int
    dilation: int

    def position(self, output: Any, tap: Any) -> Any:
        return output * self.stride + tap * self.dilation - self.padding

    def outputs(self, size: int, taps: int) -> int:
        return (size + 2 * self.padding - self.dilation * (taps - 1) - 1) // self.stride + 1
