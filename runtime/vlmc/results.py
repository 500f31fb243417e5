"""What a request gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int  # an image counts as its one placeholder
    completion_tokens: int
    total_tokens: int
    prefill_tokens: int  # the prompt's effective length, with its images expanded
    image_tokens: int
    cached_tokens: int  # rows of the prefill that were not computed again


@dataclass(frozen=True)
class Timings:
    ttft_s: float  # from reading the images to the first token
    preprocess_s: float
    vision_s: float
    prefill_s: float
    decode_tok_s: float | None  # over the tokens after the first


@dataclass(frozen=True)
class ImageUsage:
    """An image as the model saw it."""

    width: int
    height: int
    tokens: int


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # without the stop token
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    images: list[ImageUsage]
    notices: list[str]
