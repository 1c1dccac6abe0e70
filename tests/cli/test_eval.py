import json
import math
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autodeploy import LLM
from autodeploy.configs import registry
from autodeploy.configs.layers import load_config
from tests.helpers import random_tokens, reference_logits, save_tiny
from tests.manual import examples

pytest.importorskip("lm_eval")

from autodeploy.tools.evaluation.engine_backend import EngineBackend
from autodeploy.tools.evaluation.runs import digest
from autodeploy.tools.evaluation.transformers_backend import TransformersBackend


def text(tokens):
    return " ".join(f"[{token}]" for token in tokens)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny model whose token n is the word [n]."""
    folder = tmp_path_factory.mktemp("words")
    words = Tokenizer(models.WordLevel({f"[{token}]": token for token in range(256)}, "[0]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="[1]", eos_token="[2]").save_pretrained(folder)
    return folder, save_tiny(folder, "llama", num_hidden_layers=2, max_position_embeddings=64)


@pytest.fixture(scope="module", params=["engine", "transformers"])
def backend(request, checkpoint):
    if request.param == "transformers":
        return TransformersBackend(load_config(checkpoint[0], None, {"device": "cpu"}))
    return EngineBackend(LLM(checkpoint[0], device="cpu", max_num_tokens=16, kv_cache_config={"tokens_per_block": 4}))


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def logprob(model, context, target):
    rows = reference_logits(model, context + target).log_softmax(-1)[len(context) - 1 : -1]
    return rows[range(len(target)), target].sum().item()


def continuation(model, tokens, count):
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, len(tokens) :].tolist()


def test_continuations_score_as_in_transformers_also_with_a_shared_or_cut_context(checkpoint, backend, caplog):
    model, context, long = checkpoint[1], random_tokens(30), random_tokens(90, 1)
    pairs = [(context, continuation(model, context, 3)), (context, [7, 8]), (context, [9]), (long, [5, 6]), ([], [5])]
    results = backend.loglikelihood(requests(*[(text(first), f" {text(second)}") for first, second in pairs]))
    expected = [logprob(model, first[-61:] or [1], second) for first, second in pairs]
    assert [value for value, _ in results] == pytest.approx(expected, abs=1e-3)
    assert [greedy for _, greedy in results] == [True, False, False, False, False]
    assert "1 of 5 prompts lost their start" in caplog.text


def test_a_whole_text_is_scored_window_by_window(checkpoint, backend):
    short, long = random_tokens(20), random_tokens(100, 1)
    model, results = checkpoint[1], backend.loglikelihood_rolling(requests((text(short),), (text(long),), ("",)))
    windows = logprob(model, [1], long[:62]) + logprob(model, long[37:62], long[62:])
    assert results == pytest.approx([logprob(model, [1], short), windows, 0], abs=1e-3)


def test_generation_stops_at_its_length_or_its_string(checkpoint, backend):
    context = random_tokens(9)
    tokens = continuation(checkpoint[1], context, 5)
    options = [{"until": [], "max_gen_toks": 5}, {"until": [text(tokens[3:])], "max_gen_toks": 20}]
    answers = backend.generate_until(requests(*[(text(context), each) for each in options]))
    assert [answer.strip() for answer in answers] == [text(tokens), text(tokens[:3])]


@pytest.fixture
def passages(checkpoint, tmp_path):
    """A file in LAMBADA's form, of which the model gets every other passage right; and its perplexity."""
    model, contexts = checkpoint[1], [random_tokens(12, seed) for seed in range(20)]
    pairs = [(each, continuation(model, each, 1) if index % 2 else [3]) for index, each in enumerate(contexts)]
    path = tmp_path / "passages.jsonl"
    path.write_text("".join(json.dumps({"text": text(first + second)}) + "\n" for first, second in pairs))
    return path, math.exp(-sum(logprob(model, *pair) for pair in pairs) / len(pairs))


def save_registry(name, path, **scores):
    first = digest(json.loads(path.read_text().splitlines()[0]))
    reference = {"task": "lambada_openai", "scores": scores, "samples": 1000, "source": "a paper"}
    Path("own.yaml").write_text(
        json.dumps([{"name": str(name), "references": [reference | {"first_document": first}]}])
    )
    return "--registry-file", "own.yaml"


def failures(report="report.xml"):
    cases = ElementTree.parse(report).iter("testcase")
    failed = [case for case in cases if case.find("failure") is not None]
    return {(case.get("classname"), case.get("name")): case.find("failure").get("message") for case in failed}


def test_a_local_file_is_scored_as_lambada(autodeploy, checkpoint, passages):
    scores = autodeploy("eval", checkpoint[0], "--data", passages[0], "--json").json()["scores"]
    assert {score["metric"]: score["value"] for score in scores} == pytest.approx(
        {"acc": 0.5, "perplexity": passages[1]}, rel=1e-3
    )
    assert {(score["samples"], score["passed"]) for score in scores} == {(20, None)}


def test_a_score_below_its_reference_fails_and_so_does_one_without_a_reference(autodeploy, checkpoint, passages):
    folder, path = checkpoint[0], passages[0]
    own = save_registry(folder, path, acc=0.95)
    status, out, _ = autodeploy("eval", folder, "--data", path, *own, "--junit", "report.xml")
    assert (status, "FAIL" in out, "a paper" in out) == (1, True, True)
    assert "past the limit" in failures()[str(folder), "lambada_openai: acc"]
    assert "no reference" in failures()[str(folder), "lambada_openai: perplexity"]

    path.write_text("\n".join(path.read_text().splitlines()[1:]))
    status, _, err = autodeploy("eval", folder, "--data", path, "--limit", 2, *own)
    assert (status, "measured on other data" in err) == (1, True)


def test_a_reference_that_names_no_metric_of_the_task_does_not_pass(autodeploy, checkpoint, passages):
    own = save_registry(checkpoint[0], passages[0], accuracy=0.95)
    status, _, err = autodeploy("eval", checkpoint[0], "--data", passages[0], "--limit", 2, *own)
    assert (status, "the metric accuracy" in err) == (2, True)


def test_our_registry_lists_entries_without_references_and_fails_on_one_that_cannot_run(
    autodeploy, passages, tmp_path, monkeypatch
):
    save_registry("./missing", passages[0], acc=0.5)
    known = [registry.Entry(name="./unscored"), *registry.entries(tmp_path / "own.yaml")]
    monkeypatch.setattr(registry, "entries", lambda *_: known)
    status, out, _ = autodeploy("eval", "--registry", "--data", passages[0], "--json")
    skipped = json.loads(out)["skipped"]
    assert (status, "no reference" in skipped["./unscored"], "missing" in skipped["./missing"]) == (1, True, True)


def test_the_manuals_ci_job_passes_and_then_names_the_damaged_model(autodeploy, checkpoint, passages, monkeypatch):
    [record] = [code for page, code in examples("sh") if page == "evaluation.md" and "--record" in code]
    [job] = [code for page, code in examples("yaml") if page == "evaluation.md" and "jobs:" in code]
    names = {"openai-community/gpt2": "./first", "HuggingFaceTB/SmolLM2-135M-Instruct": "./second"}
    for folder in names.values():
        shutil.copytree(checkpoint[0], folder)
    passages[0].rename("lambada_test.jsonl")

    def run(script):
        for name, folder in names.items():
            script = script.replace(name, folder)
        commands = [line.partition("autodeploy ")[2] for line in script.splitlines() if "autodeploy " in line]
        return [autodeploy(*shlex.split(command)).status for command in commands]

    assert run(record) == [0, 0]
    [reference] = registry.entries(Path("registry.yaml"))[0].references
    assert reference.scores == pytest.approx({"acc": 0.5, "perplexity": passages[1]}, rel=1e-4)
    assert run(job) == [0, 0]
    assert failures("check.xml") == failures("eval.xml") == {}

    weights = load_file("first/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"].zero_()
    save_file(weights, "first/model.safetensors")
    with Path("registry.yaml").open("a") as file:
        file.write("  - {name: variant, model: ./second, settings: {dtype: bfloat16}}\n")
        file.write("  - {name: gone, model: ./gone}\n  - {name: other, model: ./gone, test: {gates: [check]}}\n")
    own = ["--registry", "--registry-file", Path("registry.yaml").absolute(), "--junit", "report.xml"]
    monkeypatch.chdir("second")
    assert autodeploy("eval", *own).status == 1
    damaged = {("./first", "lambada_openai: acc"), ("./first", "lambada_openai: perplexity")}
    assert failures().keys() == {*damaged, ("gone", "lambada_openai")}


def test_too_few_samples_and_an_empty_registry_do_not_pass(autodeploy, checkpoint, passages):
    flags = "--registry-file", "own.yaml", "--junit", "report.xml"
    Path("own.yaml").write_text("# Nothing yet\n")
    assert autodeploy("eval", "--registry", *flags).status == autodeploy("check", "--registry", *flags).status == 1
    assert "Nothing was judged" in failures()["registry", "check"]

    status, out, _ = autodeploy("eval", checkpoint[0], "--data", passages[0], "--limit", 4, "--record", *flags)
    assert (status, "too few" in out) == (0, True)
    assert autodeploy("eval", "--registry", *flags).status == 1
    assert all("4 samples are too few" in message for message in failures().values())


def test_a_task_may_be_a_yaml_file(autodeploy, checkpoint, tmp_path):
    (tmp_path / "pick.yaml").write_text(
        "task: pick\noutput_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\n"
        "doc_to_target: answer\nmetric_list: [{metric: acc}]\n"
    )
    context = random_tokens(8)
    choices = ["[3]", text(continuation(checkpoint[1], context, 1))]
    lines = [json.dumps({"question": text(context), "choices": choices, "answer": answer}) for answer in (1, 1, 1, 0)]
    (tmp_path / "pick.jsonl").write_text("\n".join(lines * 3))
    (tmp_path / "own.yaml").write_text(
        f"- name: {checkpoint[0]}\n  references:\n  - {{task: pick, task_file: pick.yaml, data: pick.jsonl}}\n"
    )
    flags = "--registry", "--registry-file", "own.yaml", "--json"
    assert autodeploy("eval", *flags, "--record").status == 0
    [score] = autodeploy("eval", *flags).json()["scores"]
    assert (score["task"], score["value"], score["reference"]) == ("pick", 0.75, 0.75)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"text": "a b"}\n{"text": ', [], "data.jsonl:2"),
        ('{"text": "a b"}\n{"txt": "a b"}', [], "keys of the first: text"),
        ('{"sentence": "a b"}', [], "'text' is undefined"),
        ("", [], "no documents"),
        ('{"text": "a b"}', ["--task", "lambada_opnai"], "Did you mean lambada_openai"),
        ('{"text": "a b"}', ["--task", "lambada"], "a group of tasks"),
        ('{"text": "a b"}', ["--task", "none.yaml"], "none.yaml"),
        ('{"text": "a b"}', ["--task", "group.yaml"], "a --task of its own"),
        ('{"text": "a b"}', ["--registry"], "either a MODEL or --registry"),
        ('{"text": "a b"}', ["--record"], "Give --registry-file"),
        ('{"text": "a b"}', ["--registry-file", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_mistakes_show_before_the_model_is_looked_for(autodeploy, tmp_path, content, flags, message):
    (tmp_path / "data.jsonl").write_text(content)
    (tmp_path / "group.yaml").write_text("{group: mine, task: [lambada_openai]}")
    status, out, err = autodeploy("eval", "./no-such-model", "--data", "data.jsonl", *flags)
    assert (status, out) == (2, "")
    assert message in err
