"""Continuous batching: each step admits, encodes a slice of an image, runs rows and samples."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from math import prod

import numpy as np

from vlmc.arrays import Floats
from vlmc.artifact.manifest import Language
from vlmc.artifact.reader import Artifact
from vlmc.backend import cores
from vlmc.backend.language import LanguageExecutor
from vlmc.backend.loading import load_build
from vlmc.engine.image_encoder import FeatureCache, ImageEncoder
from vlmc.engine.request import Constraint, Event, Request, TextDelta
from vlmc.engine.sampling import SamplingParams
from vlmc.engine.scheduler import Capacity, Chunk, Scheduler, SequenceState
from vlmc.errors import VlmcError
from vlmc.images.prepare import PreparedImage
from vlmc.limits import Limits
from vlmc.prompt.builder import PromptBuilder
from vlmc.prompt.prepared import PreparedPrompt
from vlmc.results import Generation

DEFAULT_CONTEXT = 32768
_DEFAULT_CACHE_BYTES = 1 << 30
_PREFIXES, _SNAPSHOTS = 64, 16  # a snapshot of recurrent state takes tens of megabytes


class Engine:
    """Has no thread of its own: whoever waits for a result calls `step`, from any thread."""

    def __init__(
        self,
        artifact: Artifact,
        *,
        threads: int | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        limits: Limits | None = None,
        speculate: bool = True,
    ) -> None:
        self.manifest = manifest = artifact.manifest
        language = manifest.language
        self.context, capacity = plan_capacity(language, context, cache_tokens)
        self.threads = cores.default_threads() if threads is None else threads
        if not 1 <= self.threads <= cores.MOST_THREADS:
            raise VlmcError(f"threads must be from 1 to {cores.MOST_THREADS}")

        self._speculates = speculate
        self.build = artifact.runnable_build()
        self.features = FeatureCache()
        self.prompts = PromptBuilder(artifact, self.context, limits or Limits(), self.features)
        device = load_build(artifact, self.build, self.threads)
        self.executor = LanguageExecutor(device, language, capacity.pages, capacity.slots)
        self.encoder = ImageEncoder(device, manifest.vision, self.features)
        self.scheduler = Scheduler(capacity, self.executor)
        self._arriving: deque[Request] = deque()
        self._requests: dict[SequenceState, Request] = {}
        # They shared a step that failed, and run alone until it is known whose fault that was.
        self._suspects: set[SequenceState] = set()
        self._lock = threading.Lock()

    @property
    def active(self) -> int:
        return len(self.scheduler.running)

    @property
    def queued(self) -> int:
        return len(self._arriving) + len(self.scheduler.waiting)

    def submit(self, request: Request) -> None:
        self._arriving.append(request)

    def complete(
        self,
        prompt: PreparedPrompt,
        sampling: SamplingParams,
        started: float | None = None,
        constraint: Constraint | None = None,
    ) -> Generation:
        """Run one request to its end."""
        events: deque[Event] = deque(maxlen=1)
        started = time.perf_counter() if started is None else started
        self.submit(
            Request(prompt, sampling, self.prompts.tokenizer, events.append, started, constraint)
        )
        while not events or isinstance(events[0], TextDelta):
            self.step()
        outcome = events[0]
        if isinstance(outcome, Exception):
            raise outcome
        assert isinstance(outcome, Generation)
        return outcome

    def step(self) -> bool:
        """False if there was nothing to do."""
        with self._lock:
            self._take_in()
            self.scheduler.admit()
            self._encode_slice()
            if chunks := self.scheduler.plan():
                self._compute(chunks)
            return bool(chunks or self._requests)

    def fail_all(self, error: Exception) -> None:
        """For when the engine itself has broken, so it relies on no other part."""
        requests = [*self._requests.values(), *self._arriving.copy()]
        self._requests.clear()
        self._arriving.clear()
        for request in requests:
            request.listener(error)

    def forget(self) -> None:
        """Empty the caches of image embeddings and prefixes."""
        with self._lock:
            self.features.clear()
            while self.scheduler.prefixes.evict():
                pass

    def _take_in(self) -> None:
        while self._arriving:
            request = self._arriving.popleft()
            self._requests[request.sequence] = request
            self.scheduler.add(request.sequence)
        for request in [request for request in self._requests.values() if request.cancelled]:
            self._end(request, None)

    def _encode_slice(self) -> None:
        """One stage of the oldest running request's next image. Sequences wait for their images."""
        waiting = []
        for sequence in self.scheduler.running:
            image = self._next_image(sequence)
            sequence.blocked = image is not None
            if image is not None:
                waiting.append((self._requests[sequence], image))
        if not waiting:
            self.encoder.abandon()
            return
        request, image = waiting[0]
        start = time.perf_counter()
        try:
            self.encoder.advance(image)
        except Exception as error:
            self._end(request, error)
        request.vision_s += time.perf_counter() - start

    def _next_image(self, sequence: SequenceState) -> PreparedImage | None:
        """The first image that the sequence still needs; those in a cached prefix it does not."""
        for span in self._requests[sequence].prompt.spans:
            if span.stop > sequence.computed and not self.encoder.has_features(span.image):
                return span.image
        return None

    def _compute(self, chunks: list[Chunk]) -> None:
        chunks = self._isolate_suspect(chunks)
        requests = [self._requests[chunk.sequence] for chunk in chunks]
        start = time.perf_counter()
        try:
            draft = self._draft(requests, chunks)
            batch = [
                request.step_input(chunk, draft)
                for request, chunk in zip(requests, chunks, strict=True)
            ]
            logits = iter(self.executor.step(batch))
        except BaseException as error:
            for request in reversed(requests):
                self.scheduler.restart(request.sequence)  # the step may have changed its state
            if not isinstance(error, Exception):
                raise
            if len(requests) == 1:
                self._end(requests[0], error)
            else:
                self._suspects |= {request.sequence for request in requests}
            return
        elapsed = time.perf_counter() - start
        for request, chunk in zip(requests, chunks, strict=True):
            self.scheduler.commit(chunk)
            if not request.is_decoding:
                request.prefill_s += elapsed
            if chunk.is_last:
                self._suspects.discard(request.sequence)
                self._sample(request, logits, draft)

    def _isolate_suspect(self, chunks: list[Chunk]) -> list[Chunk]:
        """A sequence from a failed step runs alone, so that a second failure names its cause."""
        for chunk in chunks:
            if chunk.sequence in self._suspects:
                return [chunk]
        return chunks

    def _draft(self, requests: list[Request], chunks: list[Chunk]) -> list[int]:
        """Only a lone decode step waits on memory enough for extra rows to be nearly free."""
        request, chunk = requests[0], chunks[0]
        if (
            not self._speculates
            or len(requests) > 1
            or not request.is_decoding
            or chunk.sequence.pending > 1
        ):
            return []
        draft = request.drafter.propose()[: self.context - chunk.stop]
        return draft[: self.scheduler.begin_draft(request.sequence, len(draft))]

    def _sample(self, request: Request, logits: Iterator[Floats], draft: list[int]) -> None:
        """Samples as plain decoding would. A drafted row counts only if its token was chosen."""
        outcome: Generation | Exception | None
        stops, accepted = self.manifest.text.stop_tokens, 0
        try:
            while True:
                outcome = request.advance(next(logits), stops, self.context)
                if (
                    outcome
                    or accepted == len(draft)
                    or request.sequence.row_ids[-1] != draft[accepted]
                ):
                    break
                accepted += 1
        except Exception as error:
            outcome = error
        if draft:
            request.drafter.learn(len(draft), accepted)
            self.scheduler.end_draft(request.sequence, len(draft), accepted)
        if outcome:
            self._end(request, outcome)

    def _end(self, request: Request, outcome: Generation | Exception | None) -> None:
        self._suspects.discard(request.sequence)
        self.scheduler.remove(request.sequence, remember=isinstance(outcome, Generation))
        if self._requests.pop(request.sequence, None) and outcome is not None:
            request.listener(outcome)


def plan_capacity(
    language: Language, context: int | None, cache_tokens: int | None
) -> tuple[int, Capacity]:
    """The context and the cache's size, checked and with their defaults filled in."""
    context = min(language.context, DEFAULT_CONTEXT) if context is None else context
    if not 2 <= context <= language.context:
        raise VlmcError(f"context must be from 2 to the model's {language.context} tokens")
    if cache_tokens is None:
        paged = (t for layer in language.layers if layer.storage == "paged" for t in layer.tensors)
        page_bytes = sum(prod(t.shape) * np.dtype(t.dtype).itemsize for t in paged)
        affordable = _DEFAULT_CACHE_BYTES // max(page_bytes, 1) * language.page_rows
        cache_tokens = max(context, min(affordable, language.sequences * context))
    if cache_tokens < context:
        raise VlmcError(f"a cache of {cache_tokens} tokens cannot hold the context of {context}")
    return context, Capacity(
        pages=-(-cache_tokens // language.page_rows),
        page_rows=language.page_rows,
        sequences=language.sequences,
        step_rows=language.buckets[-1].rows,
        prefixes=_SNAPSHOTS if language.is_recurrent else _PREFIXES,
        recurrent=language.is_recurrent,
    )
