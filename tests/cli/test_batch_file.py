import json
import os
import resource
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.cli.input_file import parse_line, read_lines
from autodeploy.cli.output_file import results
from autodeploy.errors import AutoDeployError, RequestError


def numbers(text):
    return [json.loads(line)["line"] for line in text.splitlines()]


@given(
    prompts=st.lists(st.none() | st.text(st.sampled_from('a é😀"\n\u2028\x85\ufeff')), min_size=1).filter(any),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_requests_and_their_line_numbers_survive_any_way_of_saving(tmp_path_factory, prompts, encoding, newline):
    lines = [" " if prompt is None else json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    file = tmp_path_factory.getbasetemp() / "requests.jsonl"
    file.write_bytes(newline.join(lines).encode(encoding))
    read = {number: parse_line(line)["prompt"] for number, line in read_lines(file).items()}
    assert read == {number: prompt for number, prompt in enumerate(prompts, start=1) if prompt is not None}


def test_a_stray_byte_spoils_only_its_line(tmp_path):
    (tmp_path / "in.jsonl").write_bytes('{"prompt": "café"}\n{"prompt": "tea"}\n'.encode("cp1252"))
    lines = read_lines(tmp_path / "in.jsonl")
    assert parse_line(lines[2]) == {"prompt": "tea"}
    with pytest.raises(RequestError, match="not UTF-8"):
        parse_line(lines[1])


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n\n", "has no requests"), ("{}".encode("utf-16")[:-1], "damaged utf-16")]
)
def test_an_unusable_file_is_refused(tmp_path, content, message):
    (tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(RequestError, match=message):
        read_lines(tmp_path / "in.jsonl")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"} x', "Invalid JSON at column 17"),
        ('["a"]', "A line is an object"),
        ('{"prompt": "a", "prompt": "b"}', "appears twice"),
        pytest.param("[" * 100_000, "Unreadable JSON", id="deep"),
    ],
)
def test_a_bad_line_names_its_cause(line, message):
    with pytest.raises(RequestError, match=message):
        parse_line(line)


def test_results_replace_the_file_in_line_order_and_only_at_the_end(tmp_path):
    file = tmp_path / "out.jsonl"
    file.write_text("old")
    file.chmod(0o600)
    with results(file) as write:
        write({"line": 2, "id": "\ud800é"})
        write({"line": 1})
        assert file.read_text() == "old"
        assert numbers((tmp_path / "out.jsonl.partial").read_text()) == [2, 1]
        assert (tmp_path / "out.jsonl.partial").stat().st_mode & 0o777 == 0o600
    assert file.read_text(encoding="utf-8") == '{"line": 1}\n{"line": 2, "id": "\\ud800é"}\n'
    assert file.stat().st_mode & 0o777 == 0o600
    assert os.listdir(tmp_path) == ["out.jsonl"]


def test_each_interrupted_run_keeps_its_own_results(tmp_path, capsys):
    for line, name in enumerate(["out.jsonl.partial", "out.jsonl.partial2"]):
        with pytest.raises(KeyboardInterrupt), results(tmp_path / "out.jsonl") as write:
            write({"line": line})
            raise KeyboardInterrupt
        assert name in capsys.readouterr().err
    assert [numbers(file.read_text()) for file in sorted(tmp_path.iterdir())] == [[0], [1]]


def test_a_write_that_fails_halfway_leaves_whole_lines(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(AutoDeployError, match="File too large"), results(tmp_path / "out.jsonl") as write:
        write({"line": 1})
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
        try:
            write({"line": 2, "id": "past the limit"})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "out.jsonl.partial").read_text() == '{"line": 1}\n'


def test_an_interrupted_run_prints_what_finished(capsys):
    with pytest.raises(KeyboardInterrupt), results(None) as write:
        write({"line": 3})
        write({"line": 1})
        raise KeyboardInterrupt
    assert numbers(capsys.readouterr().out) == [1, 3]


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to("out.jsonl")
    with results(tmp_path / "link") as write:
        write({"line": 1})
    assert (tmp_path / "link").is_symlink()
    assert numbers((tmp_path / "out.jsonl").read_text()) == [1]


@pytest.mark.parametrize(("name", "cause"), [("absent/out.jsonl", "No such file"), (".", "Is a directory")])
def test_an_unwritable_output_fails_before_any_work(tmp_path, name, cause):
    with pytest.raises(AutoDeployError, match=f"Cannot write .*{cause}"), results(tmp_path / name):
        pytest.fail("the work began")


@pytest.mark.parametrize("output", ["out.jsonl", os.devnull])
def test_another_files_error_is_not_blamed_on_the_output(tmp_path, output):
    with pytest.raises(FileNotFoundError, match="weights"), results(tmp_path / output):
        (tmp_path / "weights").read_bytes()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with pytest.raises(AutoDeployError, match="No space left"), results(Path("/dev/full")) as write:
        write({"line": 1})
