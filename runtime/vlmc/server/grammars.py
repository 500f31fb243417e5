"""Holds an answer to a JSON schema, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import llguidance
import numpy as np

from vlmc.artifact import Artifact
from vlmc.errors import VlmcError
from vlmc.executor import Floats
from vlmc.limits import Limits
from vlmc.manifest import TOKENIZER_FILE
from vlmc.server.schema import Function

# Free whitespace lets a small model fill its whole answer with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher, starts_after: int | None) -> None:
        self._matcher, self._starts_after = matcher, starts_after

    def restrict(self, logits: Floats) -> None:
        if self._starts_after is None:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            self._check()
            logits[allowed[: len(logits)] == 0] = -np.inf

    def accept(self, token: int) -> None:
        if self._starts_after is None:
            self._matcher.consume_token(token)
            self._check()
        elif token == self._starts_after:
            self._starts_after = None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise VlmcError(f"the schema cannot be enforced: {_cause(self._matcher.get_error())}")


class Grammars:
    def __init__(self, artifact: Artifact, limits: Limits) -> None:
        self._artifact, self._limits = artifact, limits

    @cached_property
    def vocabulary(self) -> llguidance.LLTokenizer:
        """Built on first use: it takes a second and many megabytes."""
        manifest = self._artifact.manifest
        return llguidance.LLTokenizer(
            self._artifact.read(TOKENIZER_FILE).decode(),
            n_vocab=manifest.language.vocabulary,
            eos_token=list(manifest.text.stop_tokens),
        )

    def for_schema(self, schema: Mapping[str, Any], starts_after: int | None) -> Grammar:
        return self._build(f"start: {self._json(schema)}", starts_after)

    def for_call(self, functions: Sequence[Function], starts_after: int | None) -> Grammar:
        """{"name": ..., "arguments": ...}. Each schema stays a root, so its references resolve."""
        rules = ["start: " + " | ".join(f"call{i}" for i in range(len(functions)))]
        for i, function in enumerate(functions):
            opening = json.dumps(f'{{"name": {json.dumps(function.name)}, "arguments": ')
            schema = function.parameters or {"additionalProperties": False}
            rules.append(f'call{i}: {opening} arguments{i} "}}"')
            rules.append(f"arguments{i}: {self._json({'type': 'object'} | schema)}")
        return self._build("\n".join(rules), starts_after)

    def _json(self, schema: Mapping[str, Any]) -> str:
        return "%json " + json.dumps({**schema, "x-guidance": _SPACING})

    def _build(self, lark: str, starts_after: int | None) -> Grammar:
        if len(lark) > self._limits.schema_bytes:
            limit = self._limits.schema_bytes
            raise VlmcError(f"the schema is larger than the limit of {limit:,} bytes")
        matcher = llguidance.LLMatcher(self.vocabulary, lark, log_level=0)
        if matcher.is_error():
            raise VlmcError(f"the schema cannot be enforced: {_cause(matcher.get_error())}")
        return Grammar(matcher, starts_after)


def _cause(report: str) -> str:
    return report.strip().splitlines()[0][:300]
