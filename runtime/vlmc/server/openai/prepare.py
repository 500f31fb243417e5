"""Turns a request's body into what the engine runs and what builds its response.

Each step is a job of its own on some lane. So the event loop stays free, requests take turns, and
one whose client has gone stops after its current step.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from vlmc.bounded_json import size_of
from vlmc.engine.choices import ChoiceRequest, require_labels
from vlmc.engine.engine import Engine
from vlmc.engine.request import Constraint, Event, Request
from vlmc.engine.sampling import SamplingParams, choose_sampling
from vlmc.images.data_url import is_data_url
from vlmc.images.decode import LARGE_DECODING_BYTES, ImageFile
from vlmc.images.documents import Page, Pdf
from vlmc.lanes import Lanes
from vlmc.memory import Claim
from vlmc.prompt.builder import Answer, ChatDraft
from vlmc.prompt.messages import Conversation, ImagePart, Url, read_messages
from vlmc.prompt.pages import with_pages
from vlmc.prompt.prepared import PreparedPrompt
from vlmc.server.fetch import Fetcher
from vlmc.server.openai.output_parser import OutputParser
from vlmc.server.openai.requests import (
    LARGE_BODY_BYTES,
    PARSING_BYTES,
    ChatBody,
    CompletionBody,
    RequestBody,
    parse_body,
    read_json,
)
from vlmc.server.openai.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    ResponseBuilder,
)

T = TypeVar("T")
Body = TypeVar("Body", bound=RequestBody)

_FETCHES = 64
_ROW_BYTES = 128  # that a request keeps for each row of its prompt
_GRAMMAR_BYTES = 16  # for each byte of its parsed schema


@dataclass(frozen=True)
class PreparedRequest:
    body: RequestBody
    prompt: PreparedPrompt
    sampling: SamplingParams
    response: ResponseBuilder
    constraint: Constraint | None = None
    choices: Mapping[str, Answer] | None = None

    def request(self, engine: Engine, listener: Callable[[Event], None], started: float) -> Request:
        if self.choices:
            labels, answers = list(self.choices), list(self.choices.values())
            return ChoiceRequest(engine, self.prompt, labels, answers, listener, started)
        tokenizer = engine.prompts.tokenizer
        return Request(self.prompt, self.sampling, tokenizer, listener, started, self.constraint)


class RequestPreparer:
    def __init__(
        self,
        engine: Engine,
        fetch: Fetcher | None,
        max_image_tokens: int | None,
    ) -> None:
        self._prompts, self._manifest, self._limits = engine.prompts, engine.manifest, engine.limits
        self._decoding, self._fetch = engine.memory.decoding, fetch
        self._max_image_tokens = max_image_tokens
        self._token_bytes = engine.vocabulary.token_bytes
        # Now, since building it holds the GIL for a second. Only some requests need it to work.
        with suppress(ValueError):
            self._token_bytes(0)
        self._grammars = engine.grammars
        threads = max(1, engine.threads // 4)
        self._parsing, self._texts, self._schemas = (
            Lanes(name, threads, LARGE_BODY_BYTES) for name in ("parse", "text", "schema")
        )
        self._images = Lanes("image", threads, LARGE_DECODING_BYTES)
        self._pages = Lanes("page", threads, 0)
        self._fetches = Lanes("fetch", _FETCHES, 0)

    async def chat(self, raw: bytearray, claim: Claim) -> PreparedRequest:
        body = await _on(self._parsing, len(raw), partial(self._parse, ChatBody, raw, claim))
        sampling = self._sampling(body)
        conversation, text_size, schema_size = await _on(
            self._parsing, claim.size, partial(self._read_messages, body)
        )
        choices = None
        if body.choices is not None:
            choices = await _on(self._texts, size_of(body.choices), partial(self._answers, body))
        if any(part.pages is not None for part in conversation.images):
            conversation = await _on(self._pages, 0, partial(self._with_pages, conversation))
        draft = await _on(self._texts, text_size, partial(self._draft, body, conversation))
        constraint = None
        if schema_size:
            claim.grow(_GRAMMAR_BYTES * schema_size)
            constraint = await _on(self._schemas, schema_size, partial(self._grammar, body, draft))
        budget = body.max_image_tokens or self._max_image_tokens
        if self._fetch:
            await self._download(conversation, self._fetch, claim)
        while conversation.images:  # each data URL is dropped once it has been read
            part = conversation.images.pop(0)
            read = partial(self._read_image, part, budget, draft.image_count == 1)
            if isinstance(part.source, Page):
                file = await _on(self._pages, 0, read)
                if isinstance(part.source.document, Pdf) and isinstance(file.content, bytes):
                    claim.grow(len(file.content))
            else:
                file = await _on(self._parsing, _length(part), read)
            add = partial(self._prompts.add_image, draft, file, part.low_detail, budget)
            del part, read
            await _on(self._images, file.decoding_bytes, add)
        prompt = await _on(self._texts, len(draft.ids), partial(self._prompts.finish, draft))
        claim.grow(_ROW_BYTES * len(prompt.tokens))
        parser = OutputParser(
            prompt.opens_thought, body.offered, body.must_call, body.parallel_tool_calls
        )
        response = ChatResponseBuilder(self._manifest.name, self._token_bytes, parser)
        return PreparedRequest(body, prompt, sampling, response, constraint, choices)

    async def completion(self, raw: bytearray, claim: Claim) -> PreparedRequest:
        body = await _on(self._parsing, len(raw), partial(self._parse, CompletionBody, raw, claim))
        sampling = self._sampling(body)
        text = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
        prompt = await _on(self._texts, len(text), partial(self._prompts.from_text, text))
        claim.grow(_ROW_BYTES * len(prompt.tokens))
        response = CompletionResponseBuilder(self._manifest.name, self._token_bytes)
        return PreparedRequest(body, prompt, sampling, response)

    def _parse(self, kind: type[Body], raw: bytearray, claim: Claim) -> Body:
        with self._decoding.wait_for(PARSING_BYTES * len(raw)):
            fields = read_json(raw, self._limits)
            raw.clear()
            claim.resize(size_of(fields))
            return parse_body(kind, fields)

    def _read_messages(self, body: ChatBody) -> tuple[Conversation, int, int]:
        """With the sizes of what the template and the grammar will get."""
        conversation = read_messages(body.messages, allow_files=False, limits=self._limits)
        body.messages.clear()
        tools = size_of([[f.description, f.parameters] for f in body.offered])
        schema = body.answer_schema()
        schema_size = tools if body.must_call else 0 if schema is None else size_of(schema)
        return conversation, size_of(conversation.messages) + tools, schema_size

    def _draft(self, body: ChatBody, conversation: Conversation) -> ChatDraft:
        functions = (f.model_dump(exclude_none=True, exclude={"strict"}) for f in body.offered)
        tools = [{"type": "function", "function": function} for function in functions]
        return self._prompts.draft(conversation, body.chat_template_kwargs.enable_thinking, tools)

    def _grammar(self, body: ChatBody, draft: ChatDraft) -> Constraint:
        # A thought is free text; a grammar holds only what follows it.
        start = self._prompts.thought_end if draft.opens_thought else None
        if (schema := body.answer_schema()) is not None:
            return self._grammars.for_schema(schema, start)
        functions = [(function.name, function.parameters) for function in body.offered]
        return self._grammars.for_call(functions, start)

    async def _download(self, conversation: Conversation, fetch: Fetcher, claim: Claim) -> None:
        room = self._limits.body_bytes
        for number, part in enumerate(conversation.images):
            if isinstance(part.source, Url) and not is_data_url(part.source.text):
                most = {"image_bytes": min(self._limits.image_bytes, room)}
                bounded = replace(
                    fetch, limits=fetch.limits.model_copy(update=most), on_chunk=claim.grow
                )
                content = await _on(self._fetches, 0, partial(bounded, part.source.text, part.name))
                conversation.images[number] = replace(part, source=content)
                room -= len(content)

    def _answers(self, body: ChatBody) -> dict[str, Answer]:
        require_labels(body.choices, self._limits)
        return {label: self._prompts.answer(label) for label in body.choices or ()}

    def _with_pages(self, conversation: Conversation) -> Conversation:
        with self._decoding.wait_for(2 * sum(map(_length, conversation.images))):
            return with_pages(conversation, self._limits)

    def _read_image(self, part: ImagePart, budget: int | None, alone: bool) -> ImageFile:
        with self._decoding.wait_for(2 * _length(part)):
            return self._prompts.read_image(part, budget, alone)

    def _sampling(self, body: RequestBody) -> SamplingParams:
        return choose_sampling(self._manifest.text.sampling, **body.sampling())


async def _on(lanes: Lanes, size: int, work: Callable[[], T]) -> T:
    """Work that is cancelled while it waits never starts."""
    return await asyncio.wrap_future(lanes.submit(size, work))


def _length(part: ImagePart) -> int:
    if isinstance(part.source, Page):
        return 0  # its document has been read
    content = part.source.text if isinstance(part.source, Url) else part.source
    assert isinstance(content, str | bytes)  # a client cannot name a file
    return len(content)
