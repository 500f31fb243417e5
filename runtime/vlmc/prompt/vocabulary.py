"""The model's tokens as bytes, for grammars and log-probabilities."""

from functools import cached_property

import llguidance

from vlmc.artifact.manifest import TOKENIZER_FILE
from vlmc.artifact.reader import Artifact


class Vocabulary:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    @cached_property
    def table(self) -> llguidance.LLTokenizer:
        """Built on first use: it takes a second and many megabytes."""
        manifest = self._artifact.manifest
        return llguidance.LLTokenizer(
            self._artifact.read(TOKENIZER_FILE).decode(),
            n_vocab=manifest.language.vocabulary,
            eos_token=list(manifest.text.stop_tokens),
        )

    def token_bytes(self, token: int) -> bytes:
        return self.table.decode_bytes([token])
