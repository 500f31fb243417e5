"""A text file's chat template, made to take images if it knows only strings."""

import json
from collections.abc import Mapping

from vlmc.errors import QuotingError
from vlmc.prompt.template import ChatTemplate

# LLaVA-1.5's format, for its files, which carry no template.
VICUNA = (
    "{% for message in messages %}"
    "{% if message.role != 'system' %}{{ message.role | upper }}: {% endif %}"
    "{{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_FLATTEN = (
    "{% set flat = namespace(messages=[]) %}{% for message in messages %}"
    "{% set text %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else MARKUP }}{% endfor %}{% endset %}"
    "{% set flat.messages = flat.messages + [dict(message, content=text)] %}"
    "{% endfor %}{% set messages = flat.messages %}"
)


def taking_images(source: str, tokens: Mapping[str, str], markup: tuple[str, str, str]) -> str:
    content = [{"type": "image"}, {"type": "text", "text": "?"}]
    try:
        text = ChatTemplate(source, tokens).render(messages=[{"role": "user", "content": content}])
    except QuotingError:
        text = ""
    if markup[1] in text:
        return source
    return _FLATTEN.replace("MARKUP", json.dumps("".join(markup))) + source
