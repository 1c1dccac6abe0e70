import pytest
import torch

from autodeploy import LLM, AutoDeployError, ConfigError
from autodeploy.configs.layers import load_config
from autodeploy.transforms import pipeline
from tests.helpers import deploy, greedy, reference_logits
from tests.manual import examples

PLUGIN = """
import torch
from autodeploy import Program, transform
from autodeploy.transforms.graph import call, replace

@transform(before="gather_logits")
def scale_logits(program: Program, factor: float = 1.0) -> int:
    [selection] = program.input("logit_rows").users
    logits = selection.args[0]
    replace(logits, call(selection, torch.ops.aten.mul.Tensor, logits, factor))
    return 1
"""


def order(**transforms):
    return [stage.name for stage in pipeline.stages(load_config("any/model", None, {"transforms": transforms}))]


def test_a_users_transform_is_named_in_yaml(tiny, tmp_path):
    (tmp_path / "transforms.py").write_text(PLUGIN)
    file = tmp_path / "model.yaml"
    file.write_text("plugins: [transforms.py]\ntransforms:\n  scale_logits: {factor: 0, before: gather_logits}\n")
    llm = deploy(tiny("llama")[0], config=file)
    ran = list(llm.stats()["transforms"])
    assert ran[ran.index("gather_logits") - 1] == "scale_logits"
    [result] = llm.generate([[5, 6]], greedy(1, logprobs=0), use_tqdm=False)
    assert result.outputs[0].logprobs[0][0].logprob == pytest.approx(-5.5452, abs=1e-4)  # uniform over 256 tokens


def test_the_manuals_own_input_is_fed_by_its_provider(tiny, tmp_path):
    [code] = [code for _, code in examples("python") if code.startswith("# sharpen.py")]
    (tmp_path / "sharpen.py").write_text(code)
    folder, model = tiny("llama")
    llm = deploy(folder, plugins=[str(tmp_path / "sharpen.py")], transforms={"sharpen": {"factor": 3}})
    for result in llm.generate([[5, 6], [7, 8, 9, 10]], greedy(3, logprobs=0), use_tqdm=False):
        [output] = result.outputs
        logits = reference_logits(model, result.prompt_token_ids + output.token_ids[:-1])[-3:]
        expected = (logits * torch.tensor([[1], [3], [3]])).log_softmax(-1)
        for row, token in enumerate(output.token_ids):
            assert output.logprobs[row][token].logprob == pytest.approx(expected[row, token].item(), abs=1e-3)


def test_before_and_after_move_a_transform():
    anchor = order().index("normalize_sliding_window")
    assert order(gather_logits={"before": "normalize_sliding_window"})[anchor] == "gather_logits"
    assert order(gather_logits={"after": "normalize_sliding_window"})[anchor + 1] == "gather_logits"


def test_a_transform_follows_an_anchor_that_moves_too():
    moved = order(addmm_to_linear={"before": "fuse_norms"}, fuse_norms={"before": "shard"})
    assert moved[: moved.index("shard")][-2:] == ["addmm_to_linear", "fuse_norms"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_kv_pool: {}", r"bad\.yaml:2.*Did you mean group_kv_pools"),
        ("insert_cached_attention: {backnd: torch}", r"bad\.yaml:2.*backnd.*Did you mean backend"),
        ("insert_cached_attention: {backend: flash}", r"bad\.yaml:2.*'auto', 'cuda' or 'torch'"),
        ("gather_logits: {after: group_kv_pool}", "Did you mean group_kv_pools"),
        ("normalize_sliding_window: {after: group_kv_pools}", "normalize_sliding_window must run before"),
        ("fuse_norms: {before: shard, after: gather_logits}", r"bad\.yaml:2.*fuse_norms.*contradicts"),
        ("insert_cached_attention: {enabled: false}", "needs the KV cache"),
    ],
)
def test_mistakes_show_before_the_model_is_looked_for(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(f"transforms:\n  {text}\n")
    with pytest.raises(ConfigError, match=message):
        LLM("./no-such-model", tmp_path / "bad.yaml")


def test_a_plugin_that_cannot_be_imported():
    with pytest.raises(ConfigError, match="no_such_plugin cannot be imported"):
        LLM("./no-such-model", plugins=["no_such_plugin"])


def test_a_plugin_cannot_replace_a_built_in_transform():
    with pytest.raises(ConfigError, match="built-in"):

        @pipeline.transform
        def gather_logits(program):
            return 0


@pytest.mark.parametrize(("listed", "notices"), [({}, 1), ({"never_named": False}, 0), ({"never_named": True}, 0)])
def test_a_plugin_whose_transform_nothing_names_gets_a_notice(tmp_path, caplog, listed, notices):
    plugin = tmp_path / "mine.py"
    plugin.write_text("from autodeploy import transform\n@transform\ndef never_named(program):\n    return 0\n")
    with pytest.raises(AutoDeployError, match="no-such-model"):
        LLM("./no-such-model", plugins=[str(plugin)], transforms=listed)
    assert caplog.text.count("registers the transform never_named, which does not run") == notices
