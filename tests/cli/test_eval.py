import json
import math
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autodeploy import LLM
from autodeploy.configs import registry
from tests.helpers import random_tokens, reference_logits, save_tiny

pytest.importorskip("lm_eval")

from autodeploy.tools.evaluation.backend import Backend
from autodeploy.tools.evaluation.tasks import digest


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


@pytest.fixture(scope="module")
def backend(checkpoint):
    return Backend(LLM(checkpoint[0], device="cpu", max_num_tokens=16, kv_cache_config={"tokens_per_block": 4}))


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


def entry(name, path, accuracy):
    first = digest(json.loads(path.read_text().splitlines()[0]))
    fields = {"task": "lambada_openai", "scores": {"acc": accuracy}, "samples": 1000, "source": "a paper"}
    return registry.Entry(name=str(name), references=[{**fields, "first_document": first}])


def test_a_local_file_is_scored_as_lambada(autodeploy, checkpoint, passages):
    scores = autodeploy("eval", checkpoint[0], "--data", passages[0], "--json").json()["scores"]
    assert {score["metric"]: score["value"] for score in scores} == pytest.approx(
        {"acc": 0.5, "perplexity": passages[1]}, rel=1e-3
    )
    assert {(score["samples"], score["passed"]) for score in scores} == {(20, None)}


def test_a_score_below_its_reference_exits_1_unless_the_data_is_other(autodeploy, checkpoint, passages, monkeypatch):
    folder, path = checkpoint[0], passages[0]
    known = [entry(folder, path, 0.95)]
    monkeypatch.setattr(registry, "entries", lambda *_: known)
    status, out, _ = autodeploy("eval", folder, "--data", path)
    assert (status, "FAIL" in out, "a paper" in out) == (1, True, True)

    path.write_text("\n".join(path.read_text().splitlines()[1:]))
    status, _, err = autodeploy("eval", folder, "--data", path, "--limit", 10)
    assert (status, "measured on other data" in err) == (0, True)


def test_a_reference_that_names_no_metric_of_the_task_does_not_pass(autodeploy, checkpoint, passages, monkeypatch):
    known = entry(checkpoint[0], passages[0], 0.95)
    known.references[0].scores["accuracy"] = known.references[0].scores.pop("acc")
    monkeypatch.setattr(registry, "entries", lambda *_: [known])
    status, _, err = autodeploy("eval", checkpoint[0], "--data", passages[0], "--limit", 2)
    assert (status, "the metric accuracy" in err) == (2, True)


def test_the_registry_run_says_what_it_skipped(autodeploy, checkpoint, passages, monkeypatch):
    folder, path = checkpoint[0], passages[0]
    known = [registry.Entry(name="./unscored"), entry("./missing", path, 0.5), entry(folder, path, 0.55)]
    monkeypatch.setattr(registry, "entries", lambda *_: known)
    result = autodeploy("eval", "--registry", "--data", path, "--json").json()
    assert [score["model"] for score in result["scores"] if score["passed"]] == [str(folder)]
    assert "no reference" in result["skipped"]["./unscored"]
    assert "missing" in result["skipped"]["./missing"]
    known.pop()
    assert autodeploy("eval", "--registry", "--data", path).status == 2


def test_a_task_may_be_a_yaml_file(autodeploy, checkpoint, tmp_path):
    (tmp_path / "pick.yaml").write_text(
        "task: pick\noutput_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\n"
        "doc_to_target: answer\nmetric_list: [{metric: acc}]\n"
    )
    context = random_tokens(8)
    choices = ["[3]", text(continuation(checkpoint[1], context, 1))]
    lines = [json.dumps({"question": text(context), "choices": choices, "answer": answer}) for answer in (1, 1, 1, 0)]
    (tmp_path / "pick.jsonl").write_text("\n".join(lines))
    [score] = autodeploy("eval", checkpoint[0], "--task", "pick.yaml", "--data", "pick.jsonl", "--json").json()[
        "scores"
    ]
    assert (score["task"], score["value"]) == ("pick", 0.75)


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
    ],
)
def test_mistakes_show_before_the_model_is_looked_for(autodeploy, tmp_path, content, flags, message):
    (tmp_path / "data.jsonl").write_text(content)
    (tmp_path / "group.yaml").write_text("{group: mine, task: [lambada_openai]}")
    status, out, err = autodeploy("eval", "./no-such-model", "--data", "data.jsonl", *flags)
    assert (status, out) == (2, "")
    assert message in err
