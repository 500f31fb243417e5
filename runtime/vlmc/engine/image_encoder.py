"""Runs images through the tower a stage at a time, so that other work can go on in between."""

import threading
from collections.abc import Iterator
from typing import Any

from cachetools import LRUCache

from vlmc.arrays import Floats
from vlmc.artifact.manifest import Vision
from vlmc.backend.device import Device
from vlmc.backend.tower import TowerPass
from vlmc.images.patches import in_reading_order, tower_inputs
from vlmc.images.prepare import PreparedImage


class FeatureCache:
    """The embeddings of recent images, bounded in bytes. Safe to use from several threads."""

    def __init__(self, capacity: int = 256 << 20) -> None:
        self._entries = LRUCache[bytes, Floats](capacity, lambda features: features.nbytes)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Floats | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: bytes, features: Floats) -> None:
        with self._lock:
            if features.nbytes <= self._entries.maxsize:
                self._entries[key] = features

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class ImageEncoder:
    def __init__(self, device: Device[Any], vision: Vision, cache: FeatureCache) -> None:
        self._device, self._vision, self._cache = device, vision, cache
        self._current: tuple[bytes, Iterator[None]] | None = None
        self.encoded = 0

    def has_features(self, image: PreparedImage) -> bool:
        if image.features is None:
            image.features = self._cache.get(image.key)
        if image.features is not None:
            image.tiles = []
        return image.features is not None

    def advance(self, image: PreparedImage) -> None:
        """Run one stage. Work on the same content carries on, whichever request began it."""
        current, self._current = self._current, None  # a stage that fails is not resumed
        if current is None or current[0] != image.key:
            current = image.key, self._stages(image)
        try:
            next(current[1])
            self._current = current
        except StopIteration:
            self.has_features(image)

    def abandon(self) -> None:
        self._current = None

    def _stages(self, image: PreparedImage) -> Iterator[None]:
        recipe, features, newline = self._vision.recipe, [], None
        for tile in image.tiles:
            inputs = tower_inputs(recipe, tile)
            tower = TowerPass(self._device, self._vision, inputs)
            del inputs["patches"]
            yield from tower.stages()
            features.append(in_reading_order(recipe, inputs, tower.features()))
            newline = tower.newline()
        image.features = image.plan.assemble(features, newline)
        assert len(image.features) == image.plan.tokens
        self._cache.put(image.key, image.features)
        self.encoded += 1
