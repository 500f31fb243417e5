"""Text to tokens and back, such that only a template can write a special token."""

import re
import secrets
from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken

from vlmc.memory import release_free_memory
from vlmc.prompt.quoting import MARK


class Tokenizer:
    """Special tokens are matched only under secret aliases, which `encode` puts in their place.

    Text that a `Quoter` has marked is hidden from that substitution, and so stays plain text.
    Nothing plainer works: the library matches special tokens in a whole text or nowhere in it,
    and encoding a prompt in parts changes the tokens at each seam.
    """

    def __init__(self, source: str, image_token: int) -> None:
        self._inner = tokenizers.Tokenizer.from_str(source)
        release_free_memory()  # parsing a large vocabulary frees twice what it keeps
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
        self.special_texts = {number: token.content for number, token in special.items()}
        self.specials = frozenset(self._aliases)

    def encode(self, text: str, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a text, usually a start token."""
        text = self._special.sub(lambda match: self._aliases[match[0]], text).replace(MARK, "")
        # Unlike `encode`, this releases the GIL.
        [encoding] = self._inner.encode_batch_fast([text], add_special_tokens=framed)
        return [self._real_ids.get(number, number) for number in encoding.ids]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        # An alias may have got the id of one of the spare rows of the model's table.
        known = [number for number in ids if number not in self._real_ids]
        return str(self._inner.decode(known, skip_special_tokens))
