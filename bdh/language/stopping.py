"""Ending a stream of text before the first of some strings."""

from collections.abc import Sequence


class Stopper:
    """Holds back the end of the text for as long as a stop string may begin there."""

    def __init__(self, stops: Sequence[str], skip: int = 0) -> None:
        """The first `skip` characters are dropped."""
        self._stops, self._skip, self._held, self.stopped = stops, skip, "", False

    def feed(self, piece: str) -> str:
        """The text that is now certain."""
        piece, self._skip = piece[self._skip :], max(self._skip - len(piece), 0)
        if self.stopped or not self._stops:
            return "" if self.stopped else piece
        text = self._held + piece
        for place in range(len(text)):
            if any(text.startswith(stop, place) for stop in self._stops):
                self._held, self.stopped = "", True
                return text[:place]
            if any(stop.startswith(text[place:]) for stop in self._stops):
                self._held = text[place:]
                return text[:place]
        self._held = ""
        return text

    def finish(self) -> str:
        """What was held back, when no more text will come."""
        held, self._held, self.stopped = self._held, "", True
        return held[: min((held.index(stop) for stop in self._stops if stop in held), default=None)]
