"""Seeded damage to JSON values."""

import copy

from hypothesis import settings
from hypothesis import strategies as st

SEEDED = settings(derandomize=True, max_examples=300, deadline=None, database=None)
_JUNK = [
    None,
    True,
    0,
    -1,
    1,
    3,
    10**12,
    0.5,
    float("nan"),
    "",
    "../x",
    [],
    [[]],
    [0],
    {},
    {"a": 1},
]


def _paths(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value[:2])
    for key, member in members:
        yield (*path, key)
        if isinstance(member, dict | list):
            yield from _paths(member, (*path, key))


def damaged(value):
    """The value with one member, at any depth, removed or replaced by junk."""

    def damage(path, junk):
        owner = result = copy.deepcopy(value)
        for key in path[:-1]:
            owner = owner[key]
        if junk is ...:
            del owner[path[-1]]
        else:
            owner[path[-1]] = junk
        return result

    return st.builds(damage, st.sampled_from(list(_paths(value))), st.sampled_from([..., *_JUNK]))
