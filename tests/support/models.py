"""Compares what two checkpoints were read as, weight by weight."""

from dataclasses import fields, is_dataclass

import numpy as np

from vlmc_graphs.weights import Weight


def assert_same_model(a, b, tolerance=0.0):
    if isinstance(a, Weight):
        ours, theirs = (weight.load().astype(np.float32) for weight in (a, b))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=a.name)
    elif is_dataclass(a):
        assert type(a) is type(b)
        for field in (field for field in fields(a) if field.compare):
            assert_same_model(getattr(a, field.name), getattr(b, field.name), tolerance)
    elif isinstance(a, dict):
        assert_same_model([*a.items()], [*b.items()], tolerance)
    elif isinstance(a, list | tuple):
        for ours, theirs in zip(a, b, strict=True):
            assert_same_model(ours, theirs, tolerance)
    else:
        assert np.array_equal(a, b)
