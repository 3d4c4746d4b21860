"""How much of a fit is done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Splits the work into nested parts, and calls `show` with the share of it that is done."""

    def __init__(self, show: Callable[[float], object] = lambda _: None) -> None:
        self.show, self.start, self.width = show, 0.0, 1.0

    def reach(self, share: float) -> None:
        """This share of the current part is done."""
        self.show(self.start + share * self.width)

    @contextmanager
    def part(self, share: float) -> Iterator[None]:
        """The work inside is this share of what is left of the current part."""
        start, width = self.start, self.width
        self.width = share * width
        try:
            yield
        finally:
            self.start, self.width = start + share * width, (1 - share) * width
            self.reach(0)
