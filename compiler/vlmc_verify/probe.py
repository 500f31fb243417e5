"""Drives an engine's parts directly, to see the values between them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from vlmc.engine import Engine
from vlmc.executor import Floats, Run
from vlmc.prompt import PreparedPrompt
from vlmc.results import Generation
from vlmc.sampling import Sampling
from vlmc.scheduler import Track


def encode_images(engine: Engine, prompt: PreparedPrompt) -> None:
    for image in prompt.images:
        while not engine.encoder.has_features(image):
            engine.encoder.advance(image)


def greedy(engine: Engine, prompt: PreparedPrompt, max_tokens: int) -> Generation:
    """Through the scheduler and its caches, as a user's request goes."""
    return engine.complete(prompt, Sampling(max_tokens=max_tokens))


@contextmanager
def fresh_track(engine: Engine, rows: int) -> Iterator[Track]:
    """Pages and a slot for `rows` rows. Keys that no prompt has keep the prefix cache out."""
    track = Track([engine.manifest.language.vocabulary] * rows)
    engine.scheduler.add(track)
    engine.scheduler.admit()
    try:
        yield track
    finally:
        engine.scheduler.remove(track)


def forced_logits(
    engine: Engine,
    prompt: PreparedPrompt,
    continuation: Sequence[int],
    chunk_sizes: Iterable[int] | None = None,
) -> Floats:
    """The logits after the prompt and after each token of the continuation."""
    language = engine.manifest.language
    tokens = [*prompt.tokens, *continuation]
    first_wanted, start, logits = len(prompt.tokens) - 1, 0, []
    with fresh_track(engine, len(tokens)) as track:
        for size in itertools.cycle(chunk_sizes or [language.buckets[-1].rows]):
            stop = min(start + size, len(tokens), max(start, first_wanted) + language.sequences)
            run = Run(
                tokens[start:stop],
                start,
                prompt.positions_of(start, stop),
                track.pages,
                track.slot,
                wanted=max(0, stop - max(start, first_wanted)),
                embedded=list(prompt.embedded(start, stop)),
            )
            logits.append(engine.executor.step([run]))
            if (start := stop) == len(tokens):
                break
    return np.concatenate(logits)
