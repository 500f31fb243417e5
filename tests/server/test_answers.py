"""Reasoning and tool calls, in the formats that the templates ask for."""

import json

import pytest

from vlmc.server.openai.output_parser import OutputParser
from vlmc.server.openai.requests import Function

PROPERTIES = {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = Function(name="weather", parameters={"properties": PROPERTIES})
AS_JSON = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
AS_TAGS = (
    "<tool_call>\n<function=weather>\n<parameter=zip>\n1234\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n<parameter=city>\nSt. \nJohn\n</parameter>\n"
    "</function>\n</tool_call>"
)
UNKNOWN = AS_JSON.replace("weather", "other")


@pytest.mark.parametrize(
    ("settings", "text", "reasoning", "content", "calls"),
    [
        ({}, "a </think> <tool_call> <", "", "a </think> <tool_call> <", []),
        ({"thinking": True}, "Hm <b>\n</think>\n\nYes.", "Hm <b>\n", "Yes.", []),
        ({"thinking": True}, "Cut off </thi", "Cut off </thi", "", []),
        (
            {"functions": [WEATHER]},
            f"Sure.{AS_JSON}\n{AS_JSON}",
            "",
            "Sure.",
            [{"city": "Oslo"}] * 2,
        ),
        (
            {"functions": [WEATHER], "several_calls": False},
            f"{AS_JSON}\n{AS_TAGS}",
            *("", "", [{"city": "Oslo"}]),
        ),
        (
            {"functions": [WEATHER], "thinking": True},
            f"So.</think>\n\n{AS_TAGS}",
            *("So.", "", [{"zip": "1234", "days": 3, "city": "St. \nJohn"}]),
        ),
        ({"functions": [WEATHER]}, UNKNOWN, "", UNKNOWN, []),
        ({"functions": [WEATHER]}, AS_JSON[:30], "", AS_JSON[:30], []),
    ],
)
def test_however_the_text_is_cut(settings, text, reasoning, content, calls):
    for size in (1, 2, 3, 7, len(text)):
        parser = OutputParser(**settings)
        deltas = [d for at in range(0, len(text), size) for d in parser.feed(text[at : at + size])]
        deltas += parser.finish()
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == reasoning
        assert "".join(delta.get("content", "") for delta in deltas) == content
        found = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert [json.loads(function["arguments"]) for function in found] == calls
