"""`vlmc run`: answer one prompt."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from vlmc.artifact import open_artifact
from vlmc.cli import options
from vlmc.engine import Engine
from vlmc.errors import VlmcError
from vlmc.images.decode import read_bounded
from vlmc.limits import Limits
from vlmc.model import Model, Stream
from vlmc.results import Generation

Part = dict[str, Any]


def run_command(
    artifact: options.ArtifactName = None,
    images: options.Images = None,
    prompt: Annotated[str | None, Option(help="Default: describe the image.")] = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    max_image_tokens: options.MaxImageTokens = None,
    think: options.Think = False,
    threads: options.Threads = None,
    context: options.Context = None,
    limit: options.LimitSettings = None,
    speculate: options.Speculate = True,
    as_json: options.Json = False,
) -> None:
    """Answer one prompt about no image, one or several."""
    if prompt is None:
        if not images:
            raise VlmcError("give a --prompt, an --image, or both")
        prompt = "Describe these images." if images[1:] else "Describe this image."
    limits = options.read_limits(limit)
    messages = opening(system)
    messages.append(user_message(image_parts(images or [], limits), prompt))
    model = Model(Engine(open_artifact(artifact), threads, context, None, limits, speculate))
    stream = model.stream(
        messages,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        max_image_tokens=max_image_tokens,
        think=think,
    )
    result = show(stream, quiet=as_json)
    if as_json:
        print(json.dumps(asdict(result)))


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def user_message(images: Sequence[Part], text: str) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def image_parts(paths: Sequence[str], limits: Limits) -> list[Part]:
    name = "standard input"
    piped = read_bounded(sys.stdin.buffer, name, limits) if "-" in paths else None
    standard_input = {"type": "image", "image": piped, "name": name}
    return [standard_input if path == "-" else {"type": "image", "image": path} for path in paths]


def show(stream: Stream, quiet: bool = False) -> Generation:
    """The answer goes to standard output as it comes, and all else to standard error."""
    with stream:
        for notice in stream.notices:
            print(f"note: {notice}", file=sys.stderr)
        begun = False
        for piece in () if quiet else stream:
            shown = piece if begun else piece.lstrip()
            begun = begun or bool(shown)
            print(shown, end="", flush=True)
        if not quiet:
            print(flush=True)
        result = stream.result
    for number, image in enumerate(result.images, 1):
        size = f"{image.width}x{image.height}"
        print(f"image {number}: {size}, {image.tokens} tokens", file=sys.stderr)
    print(_summary(result), file=sys.stderr)
    return result


def _summary(result: Generation) -> str:
    usage, timings = result.usage, result.timings
    rate = f" at {timings.decode_tok_s:.1f} tokens/s" if timings.decode_tok_s else ""
    ending = ", cut off at the length limit" if result.finish_reason == "length" else ""
    return (
        f"prompt: {usage.prefill_tokens} tokens, {usage.cached_tokens} cached; "
        f"first token after {timings.ttft_s:.2f} s (preprocess {timings.preprocess_s:.2f}, "
        f"vision {timings.vision_s:.2f}, prefill {timings.prefill_s:.2f})\n"
        f"answer: {usage.completion_tokens} tokens{rate}{ending}"
    )
