"""Holds an answer to a JSON schema or to tool calls, through llguidance."""

from collections.abc import Mapping, Sequence

import llguidance
import numpy as np

from vlmc.arrays import Floats
from vlmc.engine.call_rules import FORMS, TAG_RULES, Signature, as_json, json_rule, literal
from vlmc.engine.schemas import Schema, enforceable
from vlmc.errors import QuotingError, VlmcError
from vlmc.limits import Limits
from vlmc.prompt.dialect import Dialect
from vlmc.prompt.vocabulary import Vocabulary


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def restrict(self, logits: Floats) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        logits[allowed[: len(logits)] == 0] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._matcher)


class Grammars:
    """With `after_thought`, an answer may start with the blank line that follows a thought."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits, dialect: Dialect) -> None:
        self._vocabulary, self._limits, self._dialect = vocabulary, limits, dialect

    def for_schema(self, schema: Schema, after_thought: bool = False) -> Grammar:
        return self._build("answer", [self._answer_rule(schema)], after_thought)

    def for_bare_call(self, functions: Sequence[Signature], after_thought: bool) -> Grammar:
        """One call as JSON, which needs nothing of the model's template."""
        return self._build("call", self._call_rules(functions, "json"), after_thought)

    def for_rest_of_call(self, functions: Sequence[Signature]) -> Grammar:
        """What follows a call's opening marker, in the template's own form."""
        return self._build("rest", self._rest_rules(functions), False)

    def for_schema_or_calls(
        self, schema: Schema, functions: Sequence[Signature], after_thought: bool
    ) -> Grammar:
        rules = [self._answer_rule(schema), *self._rest_rules(functions)]
        rules.append(f"marked: {self._marker(self._dialect.call_start)} rest")
        return self._build('(answer | marked ("\\n" marked)*)', rules, after_thought)

    def _answer_rule(self, schema: Schema) -> str:
        schema = enforceable(schema)
        self._require_few_optional(schema)
        return f"answer: {json_rule(schema)}"

    def _rest_rules(self, functions: Sequence[Signature]) -> list[str]:
        form = self._dialect.calls
        gap = "" if form == "named" else '"\\n"'
        rest = f"rest: {gap} call {gap} {self._marker(self._dialect.call_end)}"
        return [rest, *self._call_rules(functions, form)]

    def _call_rules(self, functions: Sequence[Signature], form: str) -> list[str]:
        functions = [Signature(name, enforceable(parameters)) for name, parameters in functions]
        self._require_few_optional([function.parameters for function in functions])
        names = [f"call{number}" for number in range(len(functions))]
        rules = [f"call: {' | '.join(names)}", *TAG_RULES]
        for name, function in zip(names, functions, strict=True):
            rules += FORMS[form](name, function) or as_json(name, function)
        return rules

    def _marker(self, text: str) -> str:
        """No text matches a token of its own, such as Qwen's for <tool_call>."""
        tokens = self._vocabulary.spelling(text)
        is_own_token = len(tokens) == 1 and self._vocabulary.table.is_special_token(tokens[0])
        return f"<[{tokens[0]}]>" if is_own_token else literal(text)

    def _require_few_optional(self, schemas: object) -> None:
        """A grammar's cost grows with the square of the properties that may be left out."""
        count, limit = _optional_properties(schemas), self._limits.schema_properties
        if count > limit:
            raise VlmcError(f"the schema has {count:,} optional properties; the limit is {limit:,}")

    def _build(self, start: str, rules: Sequence[str], after_thought: bool) -> Grammar:
        blank_line = '"\\n\\n"?' if after_thought else ""
        lark = "\n".join([f"start: {blank_line} {start}", *rules])
        if len(lark) > self._limits.schema_bytes:
            limit = self._limits.schema_bytes
            raise VlmcError(f"the schema is larger than the limit of {limit:,} bytes")
        matcher = llguidance.LLMatcher(self._vocabulary.table, lark, log_level=0)
        if matcher.is_error():
            raise _unenforceable(matcher)
        return Grammar(matcher)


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
