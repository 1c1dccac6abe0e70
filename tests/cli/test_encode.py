import json

import pytest

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_a_file_of_texts_gives_what_arguments_give(autodeploy, tmp_path):
    (tmp_path / "texts.txt").write_text("hello world\r\n\r\ngrüß dich\r\n", encoding="utf-16")
    from_file = [
        json.loads(line) for line in autodeploy("encode", MINILM, "--input", "texts.txt", "--json").out.splitlines()
    ]
    assert [record["text"] for record in from_file] == ["hello world", "grüß dich"]
    assert from_file[0]["data"][:3] == pytest.approx([-0.0345, 0.0310, 0.0067], abs=1e-4)
    assert autodeploy("encode", MINILM, "hello world").json() == pytest.approx(from_file[0]["data"], abs=1e-6)


def test_a_line_in_another_encoding_or_too_long_is_named_and_keeps_its_place(autodeploy, tmp_path):
    (tmp_path / "texts.txt").write_text("café\n\nhello world\n" + "word " * 300, encoding="cp1252")
    status, out, err = autodeploy("encode", MINILM, "--input", "texts.txt")
    bad, good, long = map(json.loads, out.splitlines())
    assert (status, bad, good[0]) == (2, None, pytest.approx(-0.0345, abs=1e-4))
    assert long is None
    assert "texts.txt:4: This model's maximum context length is 256" in err
    assert "texts.txt:1: This line is not UTF-8" in err


def test_texts_are_required(autodeploy):
    result = autodeploy("encode", MINILM)
    assert (result.status, result.out) == (2, "")
    assert "--input" in result.err
