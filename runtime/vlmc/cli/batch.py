"""`vlmc batch`: one job over folders, documents and lists of prompts."""

import hashlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from vlmc.artifact.manifest import Manifest
from vlmc.artifact.store import open_model
from vlmc.batch.inputs import Inputs, Item
from vlmc.batch.journal import open_journal
from vlmc.batch.runner import run_items
from vlmc.cli import options
from vlmc.cli.inputs import opening, read_prompt_option, read_schema, usual_prompt
from vlmc.engine.engine import Engine
from vlmc.errors import VlmcError
from vlmc.images.documents import parse_pages
from vlmc.jobs import Job, Options
from vlmc.prompt.messages import Message, user_message


class BatchCommand(TyperCommand):
    """Lets one --input take several paths, as a shell's `*.jpg` gives them."""

    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in words:
            if spelled[-2:-1] == ["--input"] and not word.startswith("-"):
                spelled.append("--input")
            spelled.append(word)
        return super().parse_args(context, spelled)


def batch_command(
    paths: Annotated[
        list[Path],
        Option("--input", metavar="PATH...", help="Images, documents, folders or JSONL files."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="JSONL. The same command resumes it.")
    ],
    artifact: options.ModelName = None,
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
    context: options.Context = None,
    limit: options.LimitSettings = None,
    speculate: options.Speculate = True,
    as_json: Annotated[bool, Option("--json", help="Rows are always JSON.", hidden=True)] = True,
) -> None:
    """Answer a prompt for each image or page, into a JSONL file."""
    from vlmc.progress import Progress

    limits, prompt = options.read_limits(limit), read_prompt_option(prompt)
    if pages:
        parse_pages(pages)
    inputs = Inputs.find(paths, pages, limits)
    if output.resolve() in {path.resolve() for path in paths}:
        raise VlmcError(f"{output} is both an input and the output")
    chosen = Options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        skip_special_tokens=skip_special_tokens,
        max_image_tokens=max_image_tokens,
        think=think,
        schema=read_schema(schema),
        choices=choices or None,
    )
    engine = Engine(
        open_model(artifact, mmproj),
        threads=threads,
        context=context,
        limits=limits,
        speculate=speculate,
        offline=True,
    )
    job, progress = Job(engine, chosen), Progress()
    job.check()

    def messages_for(item: Item) -> list[Message]:
        given = prompt if item.prompt is None else item.prompt
        text = usual_prompt(len(item.parts)) if given is None else given
        return [*opening(system), user_message(item.parts, text)]

    settings = {"model": _identity(engine.manifest), "input": sorted(map(str, paths))}
    others = {"prompt": prompt, "system": system, "pages": pages, "context": engine.context}
    if inputs.skipped:
        progress.note(f"note: {inputs.skipped:,} files are neither images nor documents")
    with (
        open_journal(output, settings | others | dict(chosen)) as journal,
        progress.count("rows", journal.rows, inputs.least_count()) as counter,
    ):
        items = inputs.items(journal.done, counter.expect_more)
        for row in run_items(engine, job, items, messages_for):
            journal.write(row)
            counter.advance()
    print(f"{output} has {journal.rows:,} rows", file=sys.stderr)
    if journal.failed:
        raise VlmcError(f"{journal.failed:,} of {journal.rows:,} rows failed; each says why")


def _identity(manifest: Manifest) -> str:
    """The same for the same weights and texts, whichever CPU they were compiled for."""
    hashes = sorted(file.sha256 for name, file in manifest.files.items() if ".vmfb" not in name)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
