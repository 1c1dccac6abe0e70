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


def test_texts_are_required(autodeploy):
    result = autodeploy("encode", MINILM)
    assert (result.status, result.out) == (2, "")
    assert "--input" in result.err
