"""Text to tokens and back, such that only a template can write a special token."""

import ctypes
import re
import secrets
from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken

_REPLACEMENT = "\ufffd"


class Tokenizer:
    """Special tokens are matched only under secret aliases, which `encode` puts in their place.

    Text that went through `quote` is hidden from that substitution, and so stays plain text.
    """

    def __init__(self, source: str, image_token: int) -> None:
        self._inner = tokenizers.Tokenizer.from_str(source)
        # Parsing a large vocabulary frees twice what it keeps, and glibc would hold on to that.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        self.placeholder: str = self._inner.id_to_token(image_token)
        added = self._inner.get_added_tokens_decoder()
        if image_token not in added or not added[image_token].special:
            self._inner.add_special_tokens([AddedToken(self.placeholder, normalized=False)])
            added = self._inner.get_added_tokens_decoder()
        special = {number: token for number, token in added.items() if token.special}
        self._inner.encode_special_tokens = True

        secret = secrets.token_hex(8)
        self._aliases = {token.content: f"\ue000{secret}{n}\ue001" for n, token in special.items()}
        self._inner.add_tokens(
            [
                AddedToken(
                    self._aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in special.values()
            ]
        )
        self._real_ids = {
            self._inner.token_to_id(self._aliases[token.content]): number
            for number, token in special.items()
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)))
        self._quotes = {text[0]: f"\ue002{secret}{ord(text[0])}\ue003" for text in self._aliases}

    def mentions_special(self, text: str) -> bool:
        return bool(self._special.search(text))

    def quote(self, text: str) -> str:
        return text.translate(str.maketrans(self._quotes))

    def encode(self, text: str, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a text, usually a start token."""
        text = self._special.sub(lambda match: self._aliases[match[0]], text)
        for character, quoted in self._quotes.items():
            text = text.replace(quoted, character)
        ids = self._inner.encode(text, add_special_tokens=framed).ids
        return [self._real_ids.get(number, number) for number in ids]

    def decode(self, ids: Sequence[int]) -> str:
        # An alias may have got the id of one of the spare rows of the model's table.
        return str(self._inner.decode([number for number in ids if number not in self._real_ids]))


class Detokenizer:
    """Turns tokens into pieces of text that never split a character or leak a stop string."""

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
