"""Continuous batching: each step admits, encodes a slice of an image, runs rows and samples."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from math import prod

import numpy as np

from vlmc import cpu
from vlmc.artifact import Artifact
from vlmc.device import Device
from vlmc.encoder import Encoder
from vlmc.errors import VlmcError, first_line
from vlmc.executor import Floats, LanguageExecutor
from vlmc.images.prepare import FeatureCache, PreparedImage
from vlmc.job import Constraint, Event, Job, Piece
from vlmc.limits import Limits
from vlmc.manifest import WEIGHTS_FILE, Language
from vlmc.prompt import PreparedPrompt
from vlmc.prompting import PromptBuilder
from vlmc.results import Generation
from vlmc.sampling import Sampling
from vlmc.scheduler import Capacity, Chunk, Scheduler, Track

DEFAULT_CONTEXT = 32768
_DEFAULT_CACHE_BYTES = 1 << 30
_PREFIXES, _SNAPSHOTS = 64, 16  # a snapshot of recurrent state takes tens of megabytes


class Engine:
    """Has no thread of its own: whoever waits for a result calls `step`, from any thread."""

    def __init__(
        self,
        artifact: Artifact,
        threads: int | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        limits: Limits | None = None,
        speculate: bool = True,
    ) -> None:
        self.manifest = manifest = artifact.manifest
        language = manifest.language
        self.context, capacity = plan_capacity(language, context, cache_tokens)
        self.threads = cpu.default_threads() if threads is None else threads
        if not 1 <= self.threads <= 256:
            raise VlmcError("threads must be from 1 to 256")

        self._speculates = speculate
        self.build = artifact.runnable_build()
        modules = [artifact.read(name) for name in (self.build.language, self.build.vision)]
        self.features = FeatureCache()
        self.prompts = PromptBuilder(artifact, self.context, limits or Limits(), self.features)
        try:
            self._device = device = Device(modules, artifact.map(WEIGHTS_FILE), self.threads)
        except (RuntimeError, ValueError, IndexError) as error:
            raise VlmcError(f"{artifact.path} does not load: {first_line(error)}") from None
        if not self.takes_images:
            raise VlmcError(f"{artifact.path} lacks a part of its vision module; recompile it")
        self.executor = LanguageExecutor(device, language, capacity.pages, capacity.slots)
        self.encoder = Encoder(device, manifest.vision, self.features)
        self.scheduler = Scheduler(capacity, self.executor)
        self._arriving: deque[Job] = deque()
        self._jobs: dict[Track, Job] = {}
        # They shared a step that failed, and run alone until it is known whose fault that was.
        self._suspects: set[Track] = set()
        self._lock = threading.Lock()

    @property
    def takes_images(self) -> bool:
        """Whether the tower's entries are loaded; loading them binds their weights too."""
        buckets = self.manifest.vision.buckets
        return all(self._device.has(stage.function) for b in buckets for stage in b.stages)

    @property
    def active(self) -> int:
        return len(self.scheduler.running)

    @property
    def queued(self) -> int:
        return len(self._arriving) + len(self.scheduler.waiting)

    def submit(self, job: Job) -> None:
        if job.prompt.spans and not self.takes_images:
            raise VlmcError("this engine cannot take images")
        self._arriving.append(job)

    def complete(
        self,
        prompt: PreparedPrompt,
        sampling: Sampling,
        started: float | None = None,
        constraint: Constraint | None = None,
    ) -> Generation:
        """Run one request to its end."""
        events: deque[Event] = deque(maxlen=1)
        started = time.perf_counter() if started is None else started
        self.submit(
            Job(prompt, sampling, self.prompts.tokenizer, events.append, started, constraint)
        )
        while not events or isinstance(outcome := events[0], Piece):
            self.step()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def step(self) -> bool:
        """False if there was nothing to do."""
        with self._lock:
            self._take_in()
            self.scheduler.admit()
            self._encode_slice()
            if chunks := self.scheduler.plan():
                self._compute(chunks)
            return bool(chunks or self._jobs)

    def fail_all(self, error: Exception) -> None:
        """For when the engine itself has broken, so it relies on no other part."""
        jobs = [*self._jobs.values(), *self._arriving.copy()]
        self._jobs.clear()
        self._arriving.clear()
        for job in jobs:
            job.listener(error)

    def forget(self) -> None:
        """Empty the caches of image embeddings and prefixes."""
        with self._lock:
            self.features.clear()
            while self.scheduler.prefixes.evict():
                pass

    def _take_in(self) -> None:
        while self._arriving:
            job = self._arriving.popleft()
            self._jobs[job.track] = job
            self.scheduler.add(job.track)
        for job in [job for job in self._jobs.values() if job.cancelled]:
            self._end(job, None)

    def _encode_slice(self) -> None:
        needy = [(self._jobs[t], i) for t in self.scheduler.running if (i := self._next_image(t))]
        if not needy:
            self.encoder.abandon()
            return
        job, image = needy[0]
        start = time.perf_counter()
        try:
            self.encoder.advance(image)
        except Exception as error:
            self._end(job, error)
        job.vision_s += time.perf_counter() - start

    def _next_image(self, track: Track) -> PreparedImage | None:
        """The first image that the sequence still needs; those in a cached prefix it does not."""
        spans = (span for span in self._jobs[track].prompt.spans if span.stop > track.computed)
        image = next((s.image for s in spans if not self.encoder.has_features(s.image)), None)
        track.blocked = image is not None
        return image

    def _compute(self, chunks: list[Chunk]) -> None:
        chunks = [chunk for chunk in chunks if chunk.track in self._suspects][:1] or chunks
        jobs = [self._jobs[chunk.track] for chunk in chunks]
        start = time.perf_counter()
        try:
            draft = self._draft(jobs, chunks)
            runs = [job.run(chunk, draft) for job, chunk in zip(jobs, chunks, strict=True)]
            logits = iter(self.executor.step(runs))
        except BaseException as error:
            for job in reversed(jobs):
                self.scheduler.restart(job.track)  # the step may have changed its state
            if not isinstance(error, Exception):
                raise
            if len(jobs) == 1:
                self._end(jobs[0], error)
            else:
                self._suspects |= {job.track for job in jobs}
            return
        elapsed = time.perf_counter() - start
        for job, chunk in zip(jobs, chunks, strict=True):
            self.scheduler.commit(chunk)
            job.prefill_s += 0 if job.is_decoding else elapsed
            if chunk.is_last:
                self._suspects.discard(job.track)
                self._sample(job, logits, draft)

    def _draft(self, jobs: list[Job], chunks: list[Chunk]) -> list[int]:
        """Only a lone decode step waits on memory enough for extra rows to be nearly free."""
        job, chunk = jobs[0], chunks[0]
        if not self._speculates or jobs[1:] or not job.is_decoding or chunk.track.pending > 1:
            return []
        draft = job.drafter.propose()[: self.context - chunk.stop]
        return draft[: self.scheduler.begin_draft(job.track, len(draft))]

    def _sample(self, job: Job, logits: Iterator[Floats], draft: list[int]) -> None:
        """Samples as plain decoding would. A drafted row counts only if its token was chosen."""
        outcome: Generation | Exception | None
        stops, accepted = self.manifest.text.stop_tokens, 0
        try:
            while not (outcome := job.advance(next(logits), stops, self.context)):
                if accepted == len(draft) or job.track.keys[-1] != draft[accepted]:
                    break
                accepted += 1
        except Exception as error:
            outcome = error
        if draft:
            job.drafter.learn(len(draft), accepted)
            self.scheduler.end_draft(job.track, len(draft), accepted)
        if outcome:
            self._end(job, outcome)

    def _end(self, job: Job, outcome: Generation | Exception | None) -> None:
        self._suspects.discard(job.track)
        self.scheduler.remove(job.track, remember=isinstance(outcome, Generation))
        if self._jobs.pop(job.track, None) and outcome is not None:
            job.listener(outcome)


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
