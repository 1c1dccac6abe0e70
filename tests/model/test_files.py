"""Hub faults, from a stand-in hub on loopback, so that huggingface_hub's own client classifies them."""

import errno
import json
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, snapshot_download

from autodeploy import CheckpointError
from autodeploy.model import files
from tests.stand_in_hub import stand_in_hub

MODEL = {"config.json": b"{}", "model.safetensors": b"weights", "modeling.py": b"", "pytorch_model.bin": b""}


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def use(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    return use


@pytest.fixture
def hub(use_hub):
    with stand_in_hub(MODEL) as server:
        use_hub(server.url)
        yield server


def locate(model="org/model", revision=None):
    return files.locate(model, revision, with_code=False)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/gated", "is gated.*hf auth login"),
        ("org/mispelt", "Check the spelling"),
        ("org/old", "no revision 'v9'"),
        ("not a/valid/id", "Check the spelling"),
    ],
)
def test_each_refusal_has_its_own_message(hub, model, message):
    with pytest.raises(CheckpointError, match=message):
        locate(model, "v9")


def test_an_unreachable_hub(use_hub):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(CheckpointError, match=r"cannot be reached.*local folder"):
            locate()


def test_weights_come_on_request_and_code_and_pickles_never(hub):
    found = locate()
    assert [file.name for file in found.folder.iterdir()] == ["config.json"]
    assert [file.read_bytes() for file in found.weights()] == [b"weights"]
    assert sorted(file.name for file in found.folder.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("fault", ["silent", "hangs up", "down"])
def test_a_cached_model_needs_no_hub(hub, fault, monkeypatch, caplog):
    weights = locate().weights()
    assert locate().weights() == weights
    assert "the cached copy is used" not in caplog.text
    hub.fault = fault
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.2)
    assert locate().weights() == weights
    assert "the cached copy is used" in caplog.text


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


SHARDED = {"config.json": b"{}", "model.safetensors.index.json": index("a.safetensors"), "a.safetensors": b"shard"}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, b"shard"),
        ({"model.safetensors": b"single"}, b"single"),
        ({"config.json": b'{"transformers_weights": "b.safetensors"}', "b.safetensors": b"named"}, b"named"),
        (
            {
                "config.json": b'{"transformers_weights": "b.safetensors.index.json"}',
                "b.safetensors.index.json": index("b.safetensors"),
                "b.safetensors": b"named",
            },
            b"named",
        ),
    ],
)
def test_the_weights_are_those_that_transformers_picks(hub, more, expected):
    hub.files = SHARDED | more
    assert [file.read_bytes() for file in locate().weights()] == [expected]
    hub.fault = "down"
    assert [file.read_bytes() for file in locate().weights()] == [expected]


@pytest.mark.parametrize("listed", [None, [], {}, {"weight": None}])
def test_a_broken_index_is_named(tmp_path, listed):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(CheckpointError, match=r"index\.json lists no shards"):
        files.ModelFiles("model", tmp_path, None).weights()


def test_a_copy_that_transformers_cached_works_offline_unless_it_lacks_a_file_that_matters(hub, monkeypatch):
    hub.files = SHARDED | {"trainer_state.json": b"{}", "generation_config.json": b"{}"}
    folder = snapshot_download("org/model", ignore_patterns="trainer_state.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [file.read_bytes() for file in locate().weights()] == [b"shard"]
    Path(folder, "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match="not wholly in the local cache"):
        locate()


def test_a_download_that_is_cut_off_is_explained(hub, monkeypatch):
    found = locate()
    hub.fault = "cuts downloads"
    monkeypatch.setattr(file_download.time, "sleep", lambda _: None)  # between the client's attempts
    with pytest.raises(CheckpointError, match="Check the network"):
        found.weights()


def test_a_full_disk_is_explained(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", full)
    with pytest.raises(CheckpointError, match=r"No space left.*HF_HOME"):
        locate()


def test_paths_that_hold_no_model(tmp_path):
    with pytest.raises(CheckpointError, match="is not a folder"):
        files.locate(str(tmp_path / "absent"), None, with_code=False)
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        files.locate(str(tmp_path), None, with_code=False)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"config\.json cannot be read"):
        files.locate(str(tmp_path), None, with_code=False).read_json("config.json")
