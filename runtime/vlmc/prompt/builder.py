"""Builds a prepared prompt from a conversation. Safe to call from several threads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from vlmc.artifact.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from vlmc.artifact.reader import Artifact
from vlmc.errors import VlmcError
from vlmc.images.decode import ImageFile, read_image
from vlmc.images.documents import Page
from vlmc.images.prepare import (
    PreparedImage,
    low_detail_budget,
    page_size,
    plan_image,
    prepare_image,
)
from vlmc.limits import Limits
from vlmc.memory import Share
from vlmc.prompt.messages import Conversation, ImagePart, Url
from vlmc.prompt.pages import url_content, with_pages
from vlmc.prompt.prepared import ImageSpan, PreparedPrompt, rotary_positions
from vlmc.prompt.quoting import MARK, Quoter
from vlmc.prompt.template import ChatTemplate
from vlmc.prompt.tokenizer import Tokenizer

THOUGHT_END = "</think>"
# No token is this long, so longer text cannot fit and is refused before it is tokenised.
_MOST_CHARACTERS_A_TOKEN = 128
_DROPPED_CHARACTERS = 1 << 20  # allowed beyond that, since a template may drop earlier thoughts
_TOKENISING_BYTES = 128  # for each character, since the library tracks its offsets
_PIECE_CHARACTERS = 1 << 15
_SEAM_TOKENS = 2 * _MOST_CHARACTERS_A_TOKEN  # the most that cutting a text can add


class Answer(NamedTuple):
    """A given text as the model would write it, and the tokens of which one would then end it."""

    tokens: list[int]
    ends: tuple[int, ...]


class _AnswerFrame(NamedTuple):
    """What the template writes around an answer."""

    prompt: str
    lead: str  # between the prompt and the answer, such as a space
    after: str


@dataclass
class ChatDraft:
    """A conversation's tokens, while its images are added one by one."""

    ids: list[int]
    after_turn: int | None  # the tokens at the end that the next turn's prompt will not have
    opens_thought: bool
    image_count: int
    images: list[PreparedImage] = field(default_factory=list)


class PromptBuilder:
    def __init__(self, artifact: Artifact, context: int, limits: Limits, memory: Share) -> None:
        self._manifest = manifest = artifact.manifest
        self.context, self.limits, self._memory = context, limits, memory
        self.tokenizer = Tokenizer(artifact.read(TOKENIZER_FILE).decode(), manifest.vision.token)
        source = artifact.read(TEMPLATE_FILE).decode()
        self.template = ChatTemplate(source, manifest.text.template_tokens)
        self._quoter = Quoter(self.tokenizer.specials, self.template.literals)

    def from_chat(
        self,
        conversation: Conversation,
        max_image_tokens: int | None = None,
        think: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> PreparedPrompt:
        conversation = with_pages(conversation, self.limits)
        draft = self.draft(conversation, think, tools)
        for part in conversation.images:
            file = self.read_image(part, max_image_tokens, draft.image_count == 1)
            self.add_image(draft, file, part.low_detail, max_image_tokens)
        return self.finish(draft)

    def check_options(self, max_image_tokens: int | None, think: bool) -> None:
        plan_image(self._manifest.vision.recipe, (1, 1), max_image_tokens)
        if think and not self.template.can_think:
            raise VlmcError("this model's template has no thinking mode")

    @property
    def thought_end(self) -> int:
        return self.tokenizer.encode(THOUGHT_END)[-1]

    def answer(self, text: str) -> Answer:
        self._require_length(len(text))
        frame, stops = self._answer_frame, self._manifest.text.stop_tokens
        known = self.tokenizer.encode(frame.prompt)
        written = frame.lead + self._quoter.quote(_checked(text))
        tokens = self.tokenizer.encode(frame.prompt + written)
        # In its place, unless it would merge with the prompt's last token.
        is_apart = tokens[: len(known)] == known
        tokens = tokens[len(known) :] if is_apart else self.tokenizer.encode(written)
        if max(tokens) >= self._manifest.language.vocabulary or not set(stops).isdisjoint(tokens):
            raise VlmcError(f"the model cannot write {text!r:.60}")
        ends = tuple(token for token in self.tokenizer.encode(frame.after)[:1] if token in stops)
        return Answer(tokens, ends or stops)

    @cached_property
    def _answer_frame(self) -> _AnswerFrame:
        question, answer = (
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in (("user", "?"), ("assistant", MARK))
        )
        with suppress(VlmcError):
            render = partial(self.template.render, enable_thinking=False)
            prompt = render(messages=[question], add_generation_prompt=True)
            before, _, after = render(messages=[question, answer]).partition(MARK)
            lead = before.removeprefix(prompt)
            return _AnswerFrame(prompt, lead if lead.isspace() else "", after)
        return _AnswerFrame("", "", "")

    def from_text(self, text: str) -> PreparedPrompt:
        """Raw text, in which special tokens count."""
        self._require_length(len(text))
        ids = self._encode(_checked(text))
        if self._manifest.vision.token in ids:
            raise VlmcError(f"the prompt has {self.tokenizer.placeholder} but no image")
        return self._expand(ids, [])

    def draft(
        self, conversation: Conversation, think: bool, tools: Sequence[Mapping[str, Any]]
    ) -> ChatDraft:
        self.check_options(None, think)
        uses_tools = tools or any("tool_calls" in message for message in conversation.messages)
        if uses_tools and not self.template.takes_tools:
            raise VlmcError("this model's template does not take tools")
        self._require_room(len(conversation.messages))  # each takes a token or more
        texts = list(_strings([conversation.messages, list(tools)]))
        self._require_length(sum(map(len, texts)) - _DROPPED_CHARACTERS)
        self._require_length(
            self._quoter.quoted_length(_checked("".join(texts))) - _DROPPED_CHARACTERS
        )

        messages = [self._quote(message) for message in conversation.messages]
        quoted_tools = self._quoter.quote(tools) or None
        variables = {"messages": messages, "tools": quoted_tools, "enable_thinking": think}
        text = self.template.render(**variables, add_generation_prompt=True)
        ids = self._encode(text)
        _require_all_text(messages, text)
        if ids.count(self._manifest.vision.token) != len(conversation.images):
            raise VlmcError("this model's template has no place for an image in such a message")
        after_turn = None
        if self._manifest.language.is_recurrent:
            history = self._encode(self.template.render(**variables, add_generation_prompt=False))
            if ids[: len(history)] == history:
                after_turn = len(ids) - len(history)
        opens_thought = text.rstrip().endswith("<think>")
        return ChatDraft(ids, after_turn, opens_thought, len(conversation.images))

    def read_image(
        self, part: ImagePart, budget: int | None = None, alone: bool = True
    ) -> ImageFile:
        """A PDF's page is drawn here, at the size that the model will use."""
        source, recipe = part.source, self._manifest.vision.recipe
        if isinstance(source, Page):
            sizer = partial(page_size, recipe, budget, alone, self.limits)
            return source.document.read(source.number, sizer)
        if isinstance(source, Url):
            source = url_content(source, part.name, self.limits)
        return read_image(source, part.name, self.limits)

    def add_image(
        self, draft: ChatDraft, file: ImageFile, low_detail: bool, budget: int | None
    ) -> None:
        recipe = self._manifest.vision.recipe
        if low_detail:
            budget = min(low_detail_budget(recipe), budget or self.context)
        with self._memory.wait_for(file.decoding_bytes):
            draft.images.append(prepare_image(recipe, file, budget, draft.image_count == 1))
        self._require_room(len(draft.ids) + sum(image.plan.tokens - 1 for image in draft.images))

    def finish(self, draft: ChatDraft) -> PreparedPrompt:
        prompt = self._expand(draft.ids, draft.images)
        turn_end = 0 if draft.after_turn is None else len(prompt.tokens) - draft.after_turn
        lead = self._answer_frame.lead
        return replace(prompt, turn_end=turn_end, opens_thought=draft.opens_thought, lead=lead)

    def _quote(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """What the user wrote, and not the roles and types that the template goes by."""
        quote = self._quoter.quote
        parts = [p | {"text": quote(p["text"])} if "text" in p else p for p in message["content"]]
        rest = {name: quote(value) for name, value in message.items() if name != "content"}
        return rest | {"role": message["role"], "content": parts}

    def _encode(self, text: str) -> list[int]:
        self._require_length(len(text) - len(MARK) * text.count(MARK))
        if len(text) > 2 * _PIECE_CHARACTERS:
            self._require_room_piecewise(text.replace(MARK, ""))
        start = self._manifest.text.template_tokens.get("bos_token")
        with self._memory.wait_for(_TOKENISING_BYTES * len(text)):
            ids = self.tokenizer.encode(text, framed=not (start and text.startswith(start)))
        self._require_room(len(ids))
        return ids

    def _require_length(self, characters: int) -> None:
        if characters > _MOST_CHARACTERS_A_TOKEN * self.context:
            raise VlmcError(f"the prompt is far too long for the context of {self.context} tokens")

    def _require_room_piecewise(self, text: str) -> None:
        """Stops at the first piece that cannot fit, so a refusal costs no more than a context."""
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            least += len(self.tokenizer.encode(piece)) - _SEAM_TOKENS
            self._require_room(least)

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
    place = 0
    for message in messages:
        for part in message["content"] if message["role"] != "assistant" else ():
            text = part.get("text", "").strip()
            # Texts nearly always keep their order, and searching from the start is quadratic.
            if (place := rendered.find(text, place)) < 0 and (place := rendered.find(text)) < 0:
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
