import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.server import limits, parsing
from autodeploy.server.errors import ApiError
from autodeploy.server.json_process import from_json_elsewhere
from autodeploy.server.parsing import Shape, measure

TEXT = st.text('"\\{}[],:a\n', max_size=8)
VALUES = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)


def count(value, shape):
    if isinstance(value, dict | list):
        shape.containers += 1
        shape.values += max(len(value) - 1, 0)
        shape.keys += len(value) if isinstance(value, dict) else 0
        for child in value.values() if isinstance(value, dict) else value:
            count(child, shape)
    return shape


@given(VALUES, st.integers(1, 9))
def test_only_what_is_outside_strings_counts_wherever_the_pieces_end(value, piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_SCANNED_BYTES", piece_bytes)
        assert measure(bytearray(json.dumps(value).encode())) == count(value, Shape())


@pytest.mark.parametrize(
    ("item", "limit", "says"),
    [(b'"a":1,', limits.KEYS, "keys"), (b"[],", limits.CONTAINERS, "arrays"), (b"1,", limits.VALUES, "values")],
)
def test_too_many_parts_are_refused_unparsed(item, limit, says):
    measure(item * limit)
    with pytest.raises(ApiError) as refusal:
        measure(item * (limit + 1))
    assert says in refusal.value.message


def test_another_process_gives_the_same_values_and_the_same_refusal():
    body = json.dumps({"ids": [*range(3000), 2**70, -0.5], "é": ['"\n😀', None, True, {"": []}]}).encode()
    assert from_json_elsewhere(bytearray(body)) == json.loads(body)
    with pytest.raises(ValueError, match="trailing comma at line 1 column 6"):
        from_json_elsewhere(b"[1,2,]")
