"""Streams an answer's tokens as text."""

from collections.abc import Sequence

from vlmc.prompt.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class Detokenizer:
    """Turns tokens into deltas of text that never split a character or leak a stop string.

    The library's `DecodeStream` cannot serve: it raises when a stray byte follows a whole
    character under byte fallback, and a model may write any bytes.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._context: list[int] = []  # a token's spacing can depend on the one before
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if text and not text.endswith(_REPLACEMENT):
            self._context, self._pending = self._pending, []
            return self._release(text)
        whole = text.rstrip(_REPLACEMENT)
        is_stop = any(stop in self._held + whole for stop in self._stops)
        return self._release(whole) if is_stop else ""

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        known, both = self._decode(self._context), self._decode(self._context + self._pending)
        return both[len(known) :] if both.startswith(known) else self._decode(self._pending)

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = open_ending(text, self._stops)
        self._held = text[cut:]
        return text[:cut]


def open_ending(text: str, marks: Sequence[str]) -> int:
    """Where the longest ending that could grow into one of the marks starts."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((i for i in starts if any(mark.startswith(text[i:]) for mark in marks)), len(text))
