"""Builds a prepared prompt from a conversation. Safe to call from several threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vlmc.artifact.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from vlmc.artifact.reader import Artifact
from vlmc.errors import VlmcError
from vlmc.images.data_url import is_data_url, read_data_url
from vlmc.images.decode import DecodedImage, decode_image
from vlmc.images.prepare import FeatureLookup, PreparedImage, low_detail_budget, prepare_image
from vlmc.limits import Limits
from vlmc.prompt.messages import Conversation, ImagePart, Url
from vlmc.prompt.prepared import ImageSpan, PreparedPrompt, rotary_positions
from vlmc.prompt.template import ChatTemplate
from vlmc.prompt.tokenizer import Tokenizer

# No token is this long, so longer text cannot fit and is refused before it is tokenised.
_MOST_CHARACTERS_A_TOKEN = 128


class PromptBuilder:
    def __init__(
        self, artifact: Artifact, context: int, limits: Limits, cache: FeatureLookup
    ) -> None:
        self._manifest = manifest = artifact.manifest
        self.context, self.limits, self._cache = context, limits, cache
        self.tokenizer = Tokenizer(artifact.read(TOKENIZER_FILE).decode(), manifest.vision.token)
        source = artifact.read(TEMPLATE_FILE).decode()
        self.template = ChatTemplate(source, manifest.text.template_tokens)

    def from_chat(
        self,
        conversation: Conversation,
        max_image_tokens: int | None = None,
        think: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> PreparedPrompt:
        if think and not self.template.can_think:
            raise VlmcError("this model's template has no thinking mode")
        uses_tools = tools or any("tool_calls" in message for message in conversation.messages)
        if uses_tools and not self.template.takes_tools:
            raise VlmcError("this model's template does not take tools")
        self.require_image_count(conversation)

        messages, safe_tools = self._as_plain_text([conversation.messages, list(tools)])
        variables = {"messages": messages, "tools": safe_tools or None, "enable_thinking": think}
        text = self.template.render(**variables, add_generation_prompt=True)
        _require_all_text(messages, text)
        ids = self._encode(text)
        if ids.count(self._manifest.vision.token) != len(conversation.images):
            raise VlmcError("this model's template has no place for an image in such a message")
        self._require_room(len(ids))

        images, rows = [], len(ids)
        for part in conversation.images:
            images.append(self._image(part, max_image_tokens, len(conversation.images)))
            rows += images[-1].plan.tokens - 1
            self._require_room(rows)
        prompt = self._expand(ids, images)
        if self._manifest.language.is_recurrent:
            history = self._encode(self.template.render(**variables, add_generation_prompt=False))
            if ids[: len(history)] == history:
                prompt = replace(prompt, turn_end=len(prompt.tokens) - (len(ids) - len(history)))
        return replace(prompt, opens_thought=text.rstrip().endswith("<think>"))

    def from_text(self, text: str) -> PreparedPrompt:
        """Raw text, in which special tokens count."""
        ids = self._encode(_checked(text))
        if self._manifest.vision.token in ids:
            raise VlmcError(f"the prompt has {self.tokenizer.placeholder} but no image")
        return self._expand(ids, [])

    def require_image_count(self, conversation: Conversation) -> None:
        if (count := len(conversation.images)) > self.limits.images:
            raise VlmcError(f"the request has {count} images; the limit is {self.limits.images}")

    def decode(self, part: ImagePart) -> DecodedImage:
        source = part.source
        if isinstance(source, Url):
            if not is_data_url(source.text):
                raise VlmcError(f"{part.name} is not a data URL, and fetching image URLs is off")
            source = read_data_url(source.text, part.name, self.limits)
        return decode_image(source, part.name, self.limits)

    def _image(self, part: ImagePart, budget: int | None, count: int) -> PreparedImage:
        recipe = self._manifest.vision.recipe
        if part.low_detail:
            budget = min(low_detail_budget(recipe), budget or self.context)
        return prepare_image(recipe, self.decode(part), part.name, budget, count == 1, self._cache)

    def _as_plain_text(self, value: Any) -> Any:
        """Quote only when needed, since templates look for marks like </think> in the text."""
        texts = [_checked(text) for text in _strings(value)]
        said = [p.get("text", "") for m in value[0] for p in m["content"]]
        # Joined too, since a template may join two parts into one special token.
        if any(map(self.tokenizer.mentions_special, [*texts, "".join(said)])):
            return _map_strings(value, self.tokenizer.quote)
        return value

    def _encode(self, text: str) -> list[int]:
        if len(text) > _MOST_CHARACTERS_A_TOKEN * self.context:
            raise VlmcError(f"the prompt is far too long for the context of {self.context} tokens")
        start = self._manifest.text.template_tokens.get("bos_token")
        return self.tokenizer.encode(text, framed=not (start and text.startswith(start)))

    def _expand(self, ids: list[int], images: list[PreparedImage]) -> PreparedPrompt:
        placeholder, language = self._manifest.vision.token, self._manifest.language
        tokens: list[int] = []
        spans, remaining = [], iter(images)
        for token in ids:
            if token != placeholder:
                tokens.append(token)
                continue
            image = next(remaining)
            markup = self.tokenizer.encode(image.plan.markup(self.tokenizer.placeholder))
            share, offset = image.plan.tokens // markup.count(placeholder), 0
            for mark in markup:
                if mark == placeholder:
                    spans.append(ImageSpan(len(tokens), len(tokens) + share, image, offset))
                    offset += share
                    tokens += [mark] * share
                else:
                    tokens.append(mark)
        if not tokens:
            raise VlmcError("the prompt is empty")
        self._require_room(len(tokens))
        if max(tokens) >= language.vocabulary:
            raise VlmcError(f"the prompt has token {max(tokens)}, for which the model has no row")
        positions, delta = rotary_positions(len(tokens), spans, language.positions == "multimodal")
        return PreparedPrompt(tokens, spans, positions, delta, logical_length=len(ids))

    def _require_room(self, rows: int) -> None:
        if rows >= self.context:
            raise VlmcError(
                f"the prompt needs at least {rows} tokens, images included, which leaves no room "
                f"in the context of {self.context}"
            )


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise VlmcError("the text is not valid Unicode: it holds a lone surrogate") from None
    return text


def _require_all_text(messages: Sequence[Mapping[str, Any]], rendered: str) -> None:
    """Templates skip roles that they do not know. An assistant's text they may rightly trim."""
    for message in messages:
        texts = (part.get("text", "").strip() for part in message["content"])
        if message["role"] != "assistant" and not all(text in rendered for text in texts):
            raise VlmcError(
                f"this model's template has no place for such a {message['role']} message"
            )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
