"""The check of a body's structure, against the value that `json` parses from it."""

import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from jaxinfer import RequestError
from jaxinfer_server import wire

TEXT = st.text('"\\[]{},a', max_size=5)
VALUES = st.recursive(TEXT | st.integers(), lambda v: st.lists(v) | st.dictionaries(TEXT, v))


def measure(value):
    """Its depth, and how many strings, arrays and objects it has."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str)
    inner = list(map(measure, [*value, *value.values()] if isinstance(value, dict) else value))
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(count for _, count in inner)


@given(VALUES, st.integers(1, 9), st.integers(1, 4), st.integers(1, 12))
def test_limits_count_only_structure(value, chunk, nesting, objects):
    depth, count = measure(value)
    with mock.patch.multiple(wire, _CHUNK=chunk, MAX_NESTING=nesting, MAX_OBJECTS=objects):
        try:
            wire._check_structure(json.dumps(value).encode())
            is_refused = False
        except RequestError:
            is_refused = True
    assert is_refused == (depth > nesting or count > objects)
