"""The request bodies. A top-level field that vlmc cannot honour is refused by name."""

import json
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vlmc.bounded_json import JsonReader
from vlmc.errors import describe_invalid
from vlmc.limits import Limits
from vlmc.server.openai.errors import ApiError

LARGE_BODY_BYTES = 64 << 10
PARSING_BYTES = 9  # for each byte of a body: one emoji makes each character of a text take four
# They label a request and do not change its answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
# Fields of which only the value that asks for nothing is supported.
_NEUTRAL: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "store": False,
    "suffix": "",
    "logit_bias": {},
    "modalities": ["text"],
    "reasoning_effort": "none",
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = ((name, value) for name, value in fields.items() if value is not None)
        # Among more fields than it has, one is sure to be refused, and each error costs time.
        return dict(islice(given, len(cls.model_fields) + 1))


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class RequestBody(Strict):
    model: str | None = None  # there is only one
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    skip_special_tokens: bool | None = None

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(
            include=set(RequestBody.model_fields) - {"model", "stream", "stream_options"}
        )


class CompletionBody(RequestBody):
    prompt: str | tuple[str]
    max_tokens: int | None = 16
    logprobs: int | None = None

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"top_logprobs": self.logprobs}


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TemplateSettings(Strict):
    enable_thinking: bool = False


class ChatBody(RequestBody):
    messages: list[Any]
    max_completion_tokens: int | None = None
    max_image_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateSettings = TemplateSettings()
    choices: Annotated[list[str], Field(fail_fast=True)] | None = None  # labels to pick among

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.response_format.type == "json_schema" and not self.response_format.json_schema:
            raise ValueError("response_format.json_schema is missing")
        if self.must_call and not self.offered:
            raise ValueError("tool_choice asks for a function that tools does not list")
        if self.offered and self.response_format.type != "text":
            raise ValueError("tools and a JSON response_format cannot be used together")
        if not self.must_call and any(function.strict for function in self.offered):
            raise ValueError("strict tools are enforced only when tool_choice demands a call")
        shaped = self.offered or self.response_format.type != "text" or self.logprobs
        if self.choices is not None and (shaped or self.chat_template_kwargs.enable_thinking):
            raise ValueError("choices cannot be used with tools, a format, logprobs or thinking")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def offered(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            return [f for f in functions if f.name == self.tool_choice.function.name]
        return functions

    def answer_schema(self) -> dict[str, Any] | None:
        """The schema that `response_format` holds the whole answer to, if any."""
        if self.response_format.json_schema and self.response_format.type == "json_schema":
            return self.response_format.json_schema.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None

    def sampling(self) -> dict[str, Any]:
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n is not None]
        return super().sampling() | {
            "max_tokens": min(limits, default=None),
            "top_logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


R = TypeVar("R", bound=RequestBody)


def read_json(body: bytes | bytearray, limits: Limits) -> dict[str, Any]:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        fields = JsonReader(limits).read(text, "the body")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if name not in _LABELS}


def parse_body(kind: type[R], fields: dict[str, Any]) -> R:
    modalities = fields.get("modalities")
    if fields.get("audio") is not None or (isinstance(modalities, list) and "audio" in modalities):
        raise ApiError(400, "audio output is not supported", "audio")
    for name, neutral in _NEUTRAL.items():
        value = fields.pop(name, None)
        if value not in (None, neutral):
            raise ApiError(400, f"{name} is supported only as {json.dumps(neutral)}", name)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        message = describe_invalid(error).replace("Extra inputs are not permitted", "not supported")
        param = next(iter(error.errors()[0]["loc"]), None)
        raise ApiError(400, message, None if param is None else str(param)) from None
