"""The routes that compute an answer, each with its API."""

from dataclasses import replace
from functools import partial

from vlmc.server.apis import anthropic_reply, anthropic_request, responses_reply
from vlmc.server.apis.api import Api, Translation
from vlmc.server.apis.chat_reply import ChatReply, CompletionReply, error_body
from vlmc.server.apis.chat_request import ChatBody, CompletionBody
from vlmc.server.apis.fields import Json, parse_body
from vlmc.server.apis.responses_request import ResponsesBody


def _chat(fields: Json) -> Translation:
    return Translation(parse_body(ChatBody, fields), ChatReply)


def _completion(fields: Json) -> Translation:
    return Translation(parse_body(CompletionBody, fields), CompletionReply)


def _response(fields: Json) -> Translation:
    body = parse_body(ResponsesBody, fields)
    reply = partial(responses_reply.ResponseReply, echoed=body.echoed())
    return Translation(parse_body(ChatBody, body.as_chat()), reply, body.notices)


def _message(fields: Json) -> Translation:
    body = parse_body(anthropic_request.MessagesBody, fields)
    return Translation(parse_body(ChatBody, body.as_chat()), anthropic_reply.MessageReply)


def _token_count(fields: Json) -> Translation:
    return replace(_message(fields), reply=anthropic_reply.TokenCount)


_OPENAI = Api(_chat, error_body, error_body, b"data: [DONE]\n\n")
_ANTHROPIC = Api(_message, anthropic_reply.error_body, anthropic_reply.error_body)
APIS = {
    "/v1/chat/completions": _OPENAI,
    "/v1/completions": replace(_OPENAI, translate=_completion),
    "/v1/responses": Api(_response, error_body, responses_reply.error_event),
    "/v1/messages": _ANTHROPIC,
    "/v1/messages/count_tokens": replace(_ANTHROPIC, translate=_token_count),
}


def api_of(path: str) -> Api:
    """Any other route fails in OpenAI's way."""
    return APIS.get(path, _OPENAI)
