"""What one server process, or one replica, runs with."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlmc.artifact.reader import Artifact, open_artifact
from vlmc.engine.engine import Engine
from vlmc.limits import Limits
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

    def start(self) -> tuple[Artifact, EngineWorker]:
        artifact = open_artifact(self.artifact)
        engine = Engine(
            artifact,
            threads=self.threads,
            context=self.context,
            cache_tokens=self.cache_tokens,
            limits=self.limits,
            speculate=self.speculate,
        )
        return artifact, EngineWorker(engine, self.max_queue)

    def fetcher(self) -> Fetcher | None:
        return None if self.image_networks is None else Fetcher(self.limits, self.image_networks)
