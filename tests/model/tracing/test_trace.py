import pytest

from autodeploy import UnsupportedModelError
from autodeploy.core import disk_cache
from autodeploy.model.tracing import trace
from tests.helpers import assert_matches, deploy, random_tokens
from tests.model.test_positions import LONGROPE
from tests.tiny import tiny_config


@pytest.fixture
def exports(monkeypatch, tmp_path):
    """Starts from an empty cache, and lists the models that torch.export is run on."""
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    seen, export = [], trace.export
    monkeypatch.setattr(trace, "export", lambda model, task: seen.append(model) or export(model, task))
    return seen


def test_a_trace_is_cached_until_something_that_shapes_it_changes(tiny, exports):
    folder, model = tiny("llama", num_hidden_layers=1)
    deploy(folder)
    assert_matches(deploy(folder, max_seq_len=32), model, [random_tokens(9)])
    assert len(exports) == 1
    deploy(folder, dtype="bfloat16")
    deploy(folder, model_kwargs={"rms_norm_eps": 1e-3})
    assert len(exports) == 3


def test_ropes_no_grad_does_not_make_export_split_the_graph(tiny, exports, monkeypatch):
    monkeypatch.delattr("torch._export.passes.replace_set_grad_with_hop_pass.sequential_split")
    deploy(tiny("llama", num_hidden_layers=1)[0])
    assert exports


def test_longropes_short_and_long_factors_never_share_a_trace(tiny, exports):
    folder, model = tiny("phi3", **LONGROPE)
    assert_matches(deploy(folder, max_seq_len=16), model, [random_tokens(6)])
    assert_matches(deploy(folder, max_seq_len=64), model, [random_tokens(40)])
    assert len(exports) == 2


def test_a_damaged_entry_is_rebuilt(tiny, exports):
    folder, model = tiny("llama", num_hidden_layers=1)
    deploy(folder)
    [entry] = (disk_cache.folder() / "graphs").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"aten.silu", b"aten.relu"))
    assert_matches(deploy(folder), model, [random_tokens(9)])
    assert len(exports) == 2


def test_an_unwritable_cache_only_costs_time(tiny, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "file"))
    folder, model = tiny("llama", num_hidden_layers=1)
    assert_matches(deploy(folder), model, [random_tokens(9)])
    assert "AUTODEPLOY_CACHE" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("bloom", "adds a bias"),
        ("doge", r"modeling_doge\.py:\d+"),
        ("minimax", r"modeling_minimax\.py:\d+"),
    ],
)
def test_models_that_packing_would_break_are_refused(tiny, model_type, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        deploy(tiny(model_type)[0], model_kwargs={"num_hidden_layers": 2 if model_type == "minimax" else 1})


def test_a_cache_that_drops_keys_by_its_own_rule_is_refused(tmp_path):
    """This one keeps the whole prompt and a window of what follows, while its uncached pass sees every token."""
    pytest.importorskip("transformers.models.unlimited_ocr")
    tiny_config("unlimited_ocr").save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="decides which keys a generated token sees"):
        deploy(tmp_path, load_format="dummy", model_kwargs={"num_hidden_layers": 1})
