import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.configs.yaml_file import MAX_BYTES, parse_yaml, read_yaml
from autodeploy.errors import ConfigError

TEXT = "# café\nouter:\n  inner: 1\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
    ids=["utf-8", "byte-order mark", "crlf", "utf-16-le", "utf-16-be"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "my.yaml").write_bytes(content)
    data, origins = read_yaml(tmp_path / "my.yaml", "my.yaml")
    assert data == {"outer": {"inner": 1}}
    assert origins == {"outer": "my.yaml:2", "outer.inner": "my.yaml:3"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("9e-1", 0.9),
        ("010", 10),
        ("08", 8),
        ("8_192", 8192),
        ("1:30", "1:30"),
        ("2025-01-31", "2025-01-31"),
        ("'12'", "12"),
        ("off", False),
        ("NULL", None),
    ],
)
def test_a_scalar_is_read_as_meant(text, value):
    read = parse_yaml(f"key: {text}", "my.yaml").data["key"]
    assert (read, type(read)) == (value, type(value))


def test_aliases_and_merges_work():
    text = "a: &shared {x: 1, y: 2}\nb:\n  <<: *shared\n  y: 3\n"
    assert parse_yaml(text, "my.yaml").data["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n  b: 1\n  c: 2\n  b: 3\n", r"my.yaml:4: a.b is already set at my.yaml:2"),
        ("a:\n\tb: 1\n", r"my.yaml:2: .*tab"),
        ("a: 1\nb: [1,\nc: 2\n", r"my.yaml:4: .*from line 2"),
        ("a: 1\n---\nb: 2\n", r"my.yaml:2: .*another document"),
        ("a: 1\n# café au lait\n".encode("cp1252"), r"my.yaml:2: .*UTF-8"),
        ("a: !!python/name:os.getcwd\n", r"my.yaml:1: .*python/name"),
        ("a: !!int many\n", r"my.yaml: .*tag"),
        ("[1]: 2\n", r"my.yaml:1: a key must be a name"),
        ("a: &loop [*loop]\n", r"contain themselves"),
        ("[" * 600, r"nested more than 32 deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_names_its_place_and_cause(content, message):
    with pytest.raises(ConfigError, match=message):
        parse_yaml(content, "my.yaml")


def test_alias_expansion_is_bounded():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(ConfigError, match="aliases expand to more than 256 KiB"):
        parse_yaml("\n".join(["a0: &a0 " + "x" * 100, *levels]), "my.yaml")


def test_size_is_bounded(tmp_path):
    (tmp_path / "big.yaml").write_text("#" * (MAX_BYTES + 1))
    with pytest.raises(ConfigError, match="larger than 256 KiB"):
        read_yaml(tmp_path / "big.yaml")


PIECES = [
    *"a1e.:-[]{},'\"#|?\n\t ",
    "&x ",
    "*x",
    "<<: ",
    ": ",
    "!!int ",
    "!!bool ",
    "!!timestamp ",
    "!!float ",
    "!!set ",
]


@given(st.binary() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_content_is_read_or_refused_by_name(content):
    try:
        parse_yaml(content, "my.yaml")
    except ConfigError as error:
        assert str(error).startswith("my.yaml:")


def test_a_no_break_space_is_named_on_its_own_line():
    with pytest.raises(ConfigError, match=r"my\.yaml:2: .*no-break space"):
        parse_yaml("# a\xa0note\nmax_seq_len:\xa064\ndtype: auto\n".encode(), "my.yaml")
