"""The model's tokens as bytes, for grammars and log-probabilities."""

from functools import cached_property

import llguidance
import tokenizers

from vlmc.artifact.manifest import TOKENIZER_FILE
from vlmc.artifact.reader import Artifact


class Vocabulary:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    @cached_property
    def table(self) -> llguidance.LLTokenizer:
        """Built on first use: it takes a second and many megabytes."""
        manifest = self._artifact.manifest
        source = self._artifact.read(TOKENIZER_FILE).decode()
        # Either the model or its tokenizer may have ids that the other lacks.
        ids = 1 + max(tokenizers.Tokenizer.from_str(source).get_vocab().values())
        return llguidance.LLTokenizer(
            source,
            n_vocab=max(manifest.language.vocabulary, ids),
            eos_token=list(manifest.text.stop_tokens),
        )

    def token_bytes(self, token: int) -> bytes:
        return self.table.decode_bytes([token])
