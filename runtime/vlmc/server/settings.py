"""What one server process, or one replica, runs with."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.applications import Starlette

from vlmc.artifact.store import open_model
from vlmc.engine.engine import Engine
from vlmc.limits import Limits
from vlmc.server.app import create_app
from vlmc.server.fetch import Fetcher, Network
from vlmc.server.worker import EngineWorker


@dataclass(frozen=True)
class Settings:
    artifact: str | None
    threads: int | None
    context: int | None
    cache_tokens: int | None
    limits: Limits
    speculate: bool
    max_queue: int
    image_networks: Sequence[Network] | None  # None fetches no URLs at all
    max_image_tokens: int | None  # for a request that names none
    mmproj: Path | None = None

    def start(self, api_key: str | None = None) -> tuple[Starlette, EngineWorker]:
        # The engine and the event loop take the GIL back many times a step, and must not wait
        # the default 5 ms for it each time that a long prompt is being prepared.
        sys.setswitchinterval(0.0005)
        artifact = open_model(self.artifact, self.mmproj)
        engine = Engine(
            artifact,
            threads=self.threads,
            context=self.context,
            cache_tokens=self.cache_tokens,
            limits=self.limits,
            speculate=self.speculate,
        )
        for budget in filter(None, (self.max_image_tokens, self.limits.image_tokens)):
            engine.prompts.check_options(budget, think=False)
        worker, networks = EngineWorker(engine, self.max_queue), self.image_networks
        fetch = None if networks is None else Fetcher(self.limits, networks)
        app = create_app(artifact, worker, api_key, fetch, self.max_image_tokens)
        gc.freeze()  # a full collection stops every thread, for as long as it has objects to visit
        return app, worker
