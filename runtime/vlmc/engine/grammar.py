"""Holds an answer to a JSON schema, through llguidance."""

import json
from collections.abc import Mapping, Sequence

import llguidance
import numpy as np

from vlmc.arrays import Floats
from vlmc.engine.schemas import Schema, enforceable
from vlmc.errors import QuotingError, VlmcError
from vlmc.limits import Limits
from vlmc.prompt.vocabulary import Vocabulary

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
            raise _unenforceable(self._matcher)


class Grammars:
    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._vocabulary, self._limits = vocabulary, limits

    def for_schema(self, schema: Schema, starts_after: int | None) -> Grammar:
        schema = enforceable(schema)
        self._require_few_optional(schema)
        return self._build(f"start: {self._json(schema)}", starts_after)

    def for_call(
        self, functions: Sequence[tuple[str, Schema | None]], starts_after: int | None
    ) -> Grammar:
        """{"name": ..., "arguments": ...}. Each schema stays a root, so its references resolve."""
        functions = [(name, enforceable(parameters)) for name, parameters in functions]
        self._require_few_optional([parameters for _, parameters in functions])
        rules = ["start: " + " | ".join(f"call{i}" for i in range(len(functions)))]
        for i, (name, parameters) in enumerate(functions):
            opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
            schema = parameters or {"additionalProperties": False}
            rules.append(f'call{i}: {opening} arguments{i} "}}"')
            rules.append(f"arguments{i}: {self._json({'type': 'object', **schema})}")
        return self._build("\n".join(rules), starts_after)

    def _require_few_optional(self, schemas: object) -> None:
        """A grammar's cost grows with the square of the properties that may be left out."""
        count, limit = _optional_properties(schemas), self._limits.schema_properties
        if count > limit:
            raise VlmcError(f"the schema has {count:,} optional properties; the limit is {limit:,}")

    def _json(self, schema: Schema) -> str:
        try:
            return "%json " + json.dumps({**schema, "x-guidance": _SPACING})
        except (TypeError, ValueError) as error:
            raise VlmcError(f"the schema is not JSON: {error}") from None

    def _build(self, lark: str, starts_after: int | None) -> Grammar:
        if len(lark) > self._limits.schema_bytes:
            limit = self._limits.schema_bytes
            raise VlmcError(f"the schema is larger than the limit of {limit:,} bytes")
        matcher = llguidance.LLMatcher(self._vocabulary.table, lark, log_level=0)
        if matcher.is_error():
            raise _unenforceable(matcher)
        return Grammar(matcher, starts_after)


def _optional_properties(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_optional_properties, value))
    if not isinstance(value, Mapping):
        return 0
    properties, required = value.get("properties"), value.get("required")
    names = set(properties) if isinstance(properties, Mapping) else set()
    if isinstance(required, list):
        names -= {name for name in required if isinstance(name, str)}
    return len(names) + _optional_properties(list(value.values()))


def _unenforceable(matcher: llguidance.LLMatcher) -> VlmcError:
    detail = matcher.get_error().strip().splitlines()[0][:300]
    return QuotingError("the schema cannot be enforced", detail)
