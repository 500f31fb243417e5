"""Turns a request's body into what the engine runs and what builds its response."""

import asyncio
from dataclasses import dataclass, replace

from vlmc.engine.grammar import Grammars
from vlmc.engine.request import Constraint
from vlmc.engine.sampling import SamplingParams, choose_sampling
from vlmc.images.data_url import is_data_url
from vlmc.prompt.messages import Conversation, Url, read_messages
from vlmc.prompt.prepared import PreparedPrompt
from vlmc.prompt.vocabulary import Vocabulary
from vlmc.server.fetch import Fetcher
from vlmc.server.openai.output_parser import THOUGHT_END, OutputParser
from vlmc.server.openai.requests import ChatBody, CompletionBody, RequestBody, parse_body
from vlmc.server.openai.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    ResponseBuilder,
)
from vlmc.server.worker import EngineWorker


@dataclass(frozen=True)
class PreparedRequest:
    body: RequestBody
    prompt: PreparedPrompt
    sampling: SamplingParams
    response: ResponseBuilder
    constraint: Constraint | None = None


class RequestPreparer:
    def __init__(self, worker: EngineWorker, vocabulary: Vocabulary, fetch: Fetcher | None) -> None:
        self._worker, self._vocabulary, self._fetch = worker, vocabulary, fetch
        self._prompts, self._manifest = worker.engine.prompts, worker.engine.manifest
        self._grammars = Grammars(vocabulary, self._prompts.limits)

    async def chat(self, raw: bytes) -> PreparedRequest:
        body = parse_body(ChatBody, raw, self._prompts.limits)
        conversation = read_messages(body.messages, allow_files=False)
        self._prompts.require_image_count(conversation)
        if self._fetch:
            await _download(conversation, self._fetch)
        has_images = bool(conversation.images)
        return await self._worker.preprocess(lambda: self._chat(body, conversation), has_images)

    async def completion(self, raw: bytes) -> PreparedRequest:
        body = parse_body(CompletionBody, raw, self._prompts.limits)

        def prepare() -> PreparedRequest:
            sampling = self._sampling(body)
            prompt = self._prompts.from_text("".join(body.prompt))
            response = CompletionResponseBuilder(self._manifest.name, self._vocabulary.token_bytes)
            return PreparedRequest(body, prompt, sampling, response)

        return await self._worker.preprocess(prepare, has_images=False)

    def _chat(self, body: ChatBody, conversation: Conversation) -> PreparedRequest:
        sampling = self._sampling(body)
        prompt = self._prompts.from_chat(
            conversation,
            body.max_image_tokens,
            body.chat_template_kwargs.enable_thinking,
            [
                {
                    "type": "function",
                    "function": f.model_dump(exclude_none=True, exclude={"strict"}),
                }
                for f in body.offered
            ],
        )
        # A thought is free text; a grammar holds only what follows it.
        start = self._prompts.tokenizer.encode(THOUGHT_END)[-1] if prompt.opens_thought else None
        constraint = None
        if body.must_call:
            functions = [(function.name, function.parameters) for function in body.offered]
            constraint = self._grammars.for_call(functions, start)
        elif (schema := body.answer_schema()) is not None:
            constraint = self._grammars.for_schema(schema, start)
        parser = OutputParser(
            prompt.opens_thought, body.offered, body.must_call, body.parallel_tool_calls
        )
        response = ChatResponseBuilder(self._manifest.name, self._vocabulary.token_bytes, parser)
        return PreparedRequest(body, prompt, sampling, response, constraint)

    def _sampling(self, body: RequestBody) -> SamplingParams:
        sampling = choose_sampling(self._manifest.text.sampling, **body.sampling())
        if sampling.top_logprobs is not None:
            self._vocabulary.token_bytes(0)  # builds the vocabulary here and not on the event loop
        return sampling


async def _download(conversation: Conversation, fetch: Fetcher) -> None:
    """Before the preprocessing stage, which a slow host would otherwise hold up."""
    room = fetch.limits.body_bytes
    for number, part in enumerate(conversation.images):
        if isinstance(part.source, Url) and not is_data_url(part.source.text):
            limits = fetch.limits.model_copy(
                update={"image_bytes": min(fetch.limits.image_bytes, room)}
            )
            content = await asyncio.to_thread(
                replace(fetch, limits=limits), part.source.text, part.name
            )
            conversation.images[number] = replace(part, source=content)
            room -= len(content)
