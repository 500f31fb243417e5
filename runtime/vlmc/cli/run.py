"""`vlmc run`: answer one prompt."""

import json
from dataclasses import asdict

from vlmc.api import load
from vlmc.cli import options
from vlmc.cli.inputs import image_parts, opening, read_prompt_option, read_schema, usual_prompt
from vlmc.cli.output import show
from vlmc.errors import VlmcError
from vlmc.prompt.messages import user_message


def run_command(
    artifact: options.ModelName = None,
    images: options.Images = None,
    prompt: options.Prompt = None,
    pages: options.Pages = None,
    schema: options.Schema = None,
    choices: options.Choices = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    skip_special_tokens: options.SkipSpecialTokens = False,
    max_image_tokens: options.MaxImageTokens = None,
    think: options.Think = False,
    mmproj: options.Mmproj = None,
    threads: options.Threads = None,
    device: options.Device = "auto",
    context: options.Context = None,
    limit: options.LimitSettings = None,
    speculate: options.Speculate = True,
    as_json: options.Json = False,
) -> None:
    """Answer one prompt about no image, one or several."""
    images, limits = images or [], options.read_limits(limit)
    if prompt == "-" and "-" in images:
        raise VlmcError("standard input can be the prompt or an image, and not both")
    if pages and not images:
        raise VlmcError("--pages needs a document, given as --image")
    text = usual_prompt(len(images)) if prompt is None else read_prompt_option(prompt) or ""
    messages = [*opening(system), user_message(image_parts(images, limits, pages), text)]
    definition = read_schema(schema)
    model = load(
        artifact,
        threads=threads,
        device=device,
        context=context,
        limits=limits,
        speculate=speculate,
        mmproj=mmproj,
    )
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
        skip_special_tokens=skip_special_tokens,
        schema=definition,
        choices=choices or None,
    )
    result = show(stream, quiet=as_json)
    if as_json:
        print(json.dumps(asdict(result)))
