"""`vlmc run`: answer one prompt."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from vlmc.api import load
from vlmc.cli import options
from vlmc.cli.inputs import image_parts, opening, user_message
from vlmc.cli.output import show
from vlmc.errors import VlmcError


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
        prompt = "Describe these images." if len(images) > 1 else "Describe this image."
    limits = options.read_limits(limit)
    messages = opening(system)
    messages.append(user_message(image_parts(images or [], limits), prompt))
    model = load(artifact, threads=threads, context=context, limits=limits, speculate=speculate)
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
