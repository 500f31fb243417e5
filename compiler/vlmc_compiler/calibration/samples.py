"""Has an engine answer the questions, and packs the results into batches of rows."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from vlmc.engine.engine import Engine
from vlmc.engine.request import Event, Request
from vlmc.engine.sampling import SamplingParams
from vlmc.errors import VlmcError
from vlmc.images.prepare import low_detail_budget
from vlmc.prompt.prepared import PreparedPrompt
from vlmc.results import Generation
from vlmc_compiler.calibration.conversations import Question
from vlmc_graphs.weights import Values

SAMPLE_ROWS = 4096  # the most of one sample
_ANSWER_TOKENS = 160
_BATCH_ROWS = 512  # the least; attention costs the square of it


@dataclass(frozen=True)
class Batch:
    """Whole samples one after another, and then padding."""

    live: int
    tokens: Values
    cache_index: Values
    position: Values
    answers: Values  # whether the next row is a token of this row's answer
    is_text: Values
    image_features: Values  # of the other live rows, in order


@dataclass(frozen=True)
class Sample:
    prompt: PreparedPrompt
    answer: list[int]
    features: dict[bytes, Values]

    def __len__(self) -> int:
        return len(self.prompt.tokens) + len(self.answer)


def answered(
    engine: Engine, questions: Sequence[Question], rows: int, advance: Callable[[int], None]
) -> list[Sample]:
    """The first questions with their answers, until they make about this many rows."""
    samples: list[Sample] = []
    waiting = iter(questions)
    while (left := rows - sum(map(len, samples))) > 0:
        count = min(engine.manifest.language.sequences, 1 + left // _ANSWER_TOKENS)
        if not (group := list(islice(waiting, count))):
            break
        for sample in _answer_together(engine, group, first_seed=len(samples)):
            samples.append(sample)
            advance(len(sample))
    return samples


def _answer_together(
    engine: Engine, questions: Sequence[Question], first_seed: int
) -> Iterator[Sample]:
    prompts = [_prepare(engine, question) for question in questions]
    features = [{i.key: engine.encoder.encode(i) for i in prompt.images} for prompt in prompts]
    tokenizer = engine.prompts.tokenizer
    outcomes: list[deque[Event]] = [deque(maxlen=1) for _ in questions]
    for number, (question, prompt) in enumerate(zip(questions, prompts, strict=True)):
        if question.answer is None:
            seed, listener = first_seed + number, outcomes[number].append
            sampling = SamplingParams(max_tokens=_ANSWER_TOKENS, temperature=1, top_k=100, seed=seed)
            engine.submit(Request(prompt, sampling, tokenizer, listener, time.perf_counter()))
    while engine.step():
        pass
    for question, prompt, outcome, images in zip(questions, prompts, outcomes, features, strict=True):
        if question.answer is not None:
            answer = tokenizer.encode(question.answer)
        elif isinstance(result := outcome[0], Generation):
            ends = engine.manifest.text.stop_tokens[-1:] if result.finish_reason == "stop" else ()
            answer = [*result.token_ids, *ends]
        else:
            raise VlmcError(f"{question.name}: {result}")
        yield Sample(prompt, answer[: engine.context - len(prompt.tokens)], images)


def _prepare(engine: Engine, question: Question) -> PreparedPrompt:
    budget = low_detail_budget(engine.manifest.vision.recipe)
    try:
        return engine.prompts.from_chat(question.conversation, budget)
    except VlmcError as error:
        raise VlmcError(f"{question.name}: {error}") from None


def batched(samples: Sequence[Sample]) -> list[Batch]:
    """All have the same number of rows, so that each layer is compiled once."""
    rows = max(_BATCH_ROWS, *map(len, samples))
    bins: list[list[Sample]] = []
    for sample in samples:
        fitting = (members for members in bins if sum(map(len, members)) + len(sample) <= rows)
        if (members := next(fitting, None)) is None:
            bins.append(members := [])
        members.append(sample)
    return [_batch(members, rows) for members in bins]


def _batch(samples: Sequence[Sample], rows: int) -> Batch:
    tokens, cache_index = np.zeros(rows, np.int32), np.zeros(rows, np.int32)
    position = np.zeros((rows, 3), np.int32)
    answers, is_text = np.zeros(rows, bool), np.ones(rows, bool)
    features, start = [], 0
    for sample in samples:
        prompt, stop = sample.prompt, start + len(sample)
        tokens[start:stop] = [*prompt.tokens, *sample.answer]
        cache_index[start:stop] = range(len(sample))
        position[start:stop] = prompt.positions_of(0, len(sample))
        answers[start + len(prompt.tokens) - 1 : stop - 1] = True
        for first, embedded in prompt.embedded(0, len(prompt.tokens), sample.features):
            is_text[start + first : start + first + len(embedded)] = False
            features.append(embedded)
        start = stop
    image_features = np.concatenate(features) if features else np.zeros((0, 0), np.float32)
    return Batch(start, tokens, cache_index, position, answers, is_text, image_features)
