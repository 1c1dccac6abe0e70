import json
import re

import pytest
from transformers import AutoTokenizer

from autodeploy import LLM, RequestError, SamplingParams, StructuredOutputsParams
from tests.helpers import deploy, save_tiny

SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 0, "maximum": 99}, "pet": {"enum": ["cat", "ñu"]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
}
CHOICES = ["yes", "yes, and", 'a "/\\\n', "\N{GRINNING FACE}"]
CASES = [
    ({"json": SCHEMA}, lambda text: 0 <= json.loads(text)["age"] <= 99 and json.loads(text)["pet"] in ("cat", "ñu")),
    ({"regex": r"[0-9]{3}/[a-zé]{2,4}"}, re.compile(r"[0-9]{3}/[a-zé]{2,4}").fullmatch),
    ({"choice": CHOICES}, CHOICES.__contains__),
    ({"grammar": 'start: "(" ("a" | "b") ")"'}, ["(a)", "(b)"].__contains__),
    ({"grammar": 'root ::= "<" [ab] ">"'}, ["<a>", "<b>"].__contains__),
]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Random weights, more rows than the tokenizer has tokens, and a pool small enough to preempt."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, "llama", vocab_size=50_400, num_hidden_layers=1, eos_token_id=50_256)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    cache = {"max_tokens": 64, "tokens_per_block": 4}
    with LLM(folder, device="cpu", max_seq_len=64, max_num_tokens=16, kv_cache_config=cache) as llm:
        yield llm


def test_outputs_obey_their_grammars_in_a_mixed_batch_with_or_without_overlap(llm, monkeypatch):
    params = [SamplingParams(structured_outputs=wanted, n=6, seed=1, max_tokens=50) for wanted, _ in CASES]
    free = SamplingParams(seed=1, max_tokens=20)
    runs = []
    for overlap in (False, True):
        monkeypatch.setattr(llm._deployment.engine, "overlap", overlap)
        runs.append([each.outputs for each in llm.generate(["Hello"] * 6, [free, *params], use_tqdm=False)])
    assert runs[0] == runs[1]
    assert runs[0][0] == llm.generate("Hello", free, use_tqdm=False)[0].outputs
    for (_, valid), outputs in zip(CASES, runs[0][1:], strict=True):
        assert all(valid(output.text) and output.finish_reason == "stop" for output in outputs), outputs
    assert llm.stats()["preemptions"] > 0
    assert llm.stats()["kv_pools"][0]["blocks_in_use"] == 0


def test_a_complete_output_ends_even_with_ignore_eos_and_a_cut_one_says_length(llm):
    def run(wanted, **fields):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**wanted), **fields)
        return llm.generate("Hello", params, use_tqdm=False)[0].outputs[0]

    complete, cut = run({"choice": ["a"]}, ignore_eos=True, max_tokens=1), run({"json_object": True}, max_tokens=1)
    assert (complete.text, complete.finish_reason) == ("a", "stop")
    assert (cut.text[0], cut.finish_reason) == ("{", "length")


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_fails_midway_ends_only_its_request(llm, monkeypatch, overlap):
    monkeypatch.setattr(llm._deployment.engine, "overlap", overlap)
    dead_end = SamplingParams(structured_outputs={"grammar": 'start: /[0-9]/ "," loop\nloop: loop'})
    with pytest.raises(RequestError, match="cannot be held"):
        llm.generate("Hello", dead_end, use_tqdm=False)
    assert llm.generate("Hello", SamplingParams(max_tokens=2), use_tqdm=False)[0].finished


@pytest.mark.parametrize(
    ("wanted", "says"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "cannot be held"),
        ({"json": "{"}, "must be a JSON schema"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\ud800"}, "valid Unicode"),
        ({"choice": []}, "non-empty"),
        ({"choice": "ab"}, "list of strings"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_a_bad_grammar_is_refused(llm, wanted, says):
    with pytest.raises(RequestError, match=says):
        llm.generate("Hello", SamplingParams(structured_outputs=wanted), use_tqdm=False)


def test_a_chain_of_references_works_until_it_would_overflow_the_stack(llm):
    def run(links):
        definitions = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(links)}
        schema = {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"const": 7}}}
        return llm.generate("Hello", SamplingParams(structured_outputs={"json": schema}), use_tqdm=False)

    with pytest.raises(RequestError, match="too deep"):
        run(20_000)
    assert run(100)[0].outputs[0].text == "7"


def test_what_cannot_go_with_a_grammar_is_refused(tiny):
    with pytest.raises(RequestError, match="min_tokens cannot be set"):
        SamplingParams(structured_outputs={"regex": "a"}, min_tokens=2)
    with deploy(tiny("llama")[0]) as llm, pytest.raises(RequestError, match="needs the tokenizer"):
        llm.generate([1], SamplingParams(structured_outputs={"regex": "a"}))
