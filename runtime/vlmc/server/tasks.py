"""Turns a request's body into what the engine runs and what builds its reply."""

import asyncio
from dataclasses import dataclass, replace

from vlmc.images.data_url import is_data_url
from vlmc.job import Constraint
from vlmc.messages import Conversation, Url, read_messages
from vlmc.prompt import PreparedPrompt
from vlmc.sampling import Sampling, choose_sampling
from vlmc.server.answers import THOUGHT_END, AnswerParser
from vlmc.server.fetch import Fetcher
from vlmc.server.grammars import Grammars
from vlmc.server.replies import ChatReply, CompletionReply, Reply
from vlmc.server.schema import ChatRequest, CompletionRequest, Request, parse_request
from vlmc.server.service import Service


@dataclass(frozen=True)
class Task:
    request: Request
    prompt: PreparedPrompt
    sampling: Sampling
    reply: Reply
    constraint: Constraint | None = None


class TaskReader:
    def __init__(self, service: Service, grammars: Grammars, fetch: Fetcher | None) -> None:
        self._service, self._grammars, self._fetch = service, grammars, fetch
        self._prompts, self._manifest = service.engine.prompts, service.engine.manifest

    async def chat(self, body: bytes) -> Task:
        request = parse_request(ChatRequest, body, self._prompts.limits)
        conversation = read_messages(request.messages, allow_files=False)
        self._prompts.require_image_count(conversation)
        if self._fetch:
            await _download(conversation, self._fetch)
        has_images = bool(conversation.images)
        return await self._service.preprocess(lambda: self._chat(request, conversation), has_images)

    async def completion(self, body: bytes) -> Task:
        request = parse_request(CompletionRequest, body, self._prompts.limits)

        def prepare() -> Task:
            sampling = self._sampling(request)
            prompt = self._prompts.from_text("".join(request.prompt))
            reply = CompletionReply(self._manifest.name, self._token_bytes)
            return Task(request, prompt, sampling, reply)

        return await self._service.preprocess(prepare, has_images=False)

    def _chat(self, request: ChatRequest, conversation: Conversation) -> Task:
        sampling = self._sampling(request)
        prompt = self._prompts.from_chat(
            conversation,
            request.max_image_tokens,
            request.chat_template_kwargs.enable_thinking,
            [
                {
                    "type": "function",
                    "function": f.model_dump(exclude_none=True, exclude={"strict"}),
                }
                for f in request.offered
            ],
        )
        # A thought is free text; a grammar holds only what follows it.
        start = self._prompts.tokenizer.encode(THOUGHT_END)[-1] if prompt.opens_thought else None
        constraint = None
        if request.must_call:
            constraint = self._grammars.for_call(request.offered, start)
        elif (schema := request.answer_schema()) is not None:
            constraint = self._grammars.for_schema(schema, start)
        parser = AnswerParser(
            prompt.opens_thought, request.offered, request.must_call, request.parallel_tool_calls
        )
        reply = ChatReply(self._manifest.name, self._token_bytes, parser)
        return Task(request, prompt, sampling, reply, constraint)

    def _sampling(self, request: Request) -> Sampling:
        sampling = choose_sampling(self._manifest.text.sampling, **request.sampling())
        if sampling.top_logprobs is not None:
            self._token_bytes(0)  # builds the vocabulary here and not on the event loop
        return sampling

    def _token_bytes(self, token: int) -> bytes:
        return self._grammars.vocabulary.decode_bytes([token])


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
