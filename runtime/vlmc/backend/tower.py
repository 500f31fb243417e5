"""Runs the vision tower, one stage at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmc.arrays import Floats
from vlmc.artifact.manifest import Vision
from vlmc.backend.device import Device


class TowerPass:
    """One tile of an image on its way through the tower."""

    def __init__(
        self, device: Device[Any], vision: Vision, inputs: Mapping[str, NDArray[Any]]
    ) -> None:
        self._device, self._vision = device, vision
        self._rows = len(inputs["patches"])
        self._stages = next(b for b in vision.buckets if b.rows >= self._rows).stages
        self._buffers: dict[str, Any] = {}
        for stage in self._stages:
            for tensor in stage.inputs:
                if tensor.name in inputs and tensor.name not in self._buffers:
                    self._buffers[tensor.name] = device.allocate(tensor)
                    device.write(self._buffers[tensor.name], inputs[tensor.name])

    def stages(self) -> Iterator[None]:
        """Runs one stage for each item taken."""
        for stage in self._stages:
            inputs = [self._buffers[tensor.name] for tensor in stage.inputs]
            results = self._device.bind(stage.function, inputs, stage.outputs)()
            self._buffers.update(zip((t.name for t in stage.outputs), results, strict=True))
            yield

    def features(self) -> Floats:
        rows = self._rows // self._vision.recipe.merge**2
        buffers = [self._buffers[name] for name in self._vision.features]
        return np.hstack([self._device.read(buffer, stop=rows) for buffer in buffers])

    def newline(self) -> Floats | None:
        return self._device.read(self._buffers["newline"]) if "newline" in self._buffers else None
