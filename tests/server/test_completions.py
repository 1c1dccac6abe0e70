import json
import math
import re
from types import SimpleNamespace

import httpx
import openai
import pytest

import autodeploy
from autodeploy import SamplingParams
from autodeploy.server import limits
from autodeploy.server.answer import _limit_logprobs
from tests.server.running import KEY, eventually, refusal, serving

ABC = "A, B, C, D,"
ABC_IDS = [32, 11, 347, 11, 327, 11, 360, 11]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("log"), "openai-community/gpt2", "--set=kv_cache_config.tokens_per_block=4"
    ) as s:
        yield s


def test_a_completion_has_text_and_usage(server):
    answers = [server.complete(ABC, max_tokens=6) for _ in range(2)]
    assert [(a.choices[0].text, a.choices[0].finish_reason) for a in answers] == [(" E, F, G,", "length")] * 2
    usage = answers[1].usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 6, 14)
    assert usage.prompt_tokens_details.cached_tokens == 4


def test_callers_with_other_salts_reuse_nothing_of_each_others(server):
    answers = [server.complete(ABC, max_tokens=1, extra={"cache_salt": salt}) for salt in ("a", "b", "a")]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 4]


@pytest.mark.parametrize(
    ("prompt", "fields", "text"),
    [
        (ABC, {"stop": "F, G"}, " E, "),
        (ABC, {"stop": [*"qwxyz", "F, X"], "max_tokens": 4}, " E, F,"),
        (ABC, {"stop": "F, G", "extra": {"include_stop_str_in_output": True}}, " E, F, G"),
        (ABC, {"extra": {"stop_token_ids": [376], "include_stop_str_in_output": True}}, " E, F"),
        (ABC, {"stop": "F", "extra": {"stop_token_ids": [376], "include_stop_str_in_output": True}}, " E, F"),
        (ABC_IDS, {"echo": True, "max_tokens": 2}, ABC + " E,"),
        (ABC, {"echo": True, "max_tokens": 0}, ABC),
        ("\N{GRINNING FACE}" * 4, {"max_tokens": 8}, "\N{GRINNING FACE}" * 4),
        (ABC, {"extra": {"structured_outputs": {"choice": ["a\u2028b"]}}}, "a\u2028b"),
        (ABC, {"extra": {"guided_choice": ["yes"]}}, "yes"),
        (ABC, {"extra": {"guided_json": {"const": 7}}}, "7"),
    ],
)
def test_streamed_and_whole_text(server, prompt, fields, text):
    [whole] = server.complete(prompt, **fields).choices
    chunks = [chunk.choices[0] for chunk in server.complete(prompt, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.text == text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]


def test_choices_of_several_prompts_are_numbered_and_stream_the_same(server):
    fields = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 4, "logprobs": 0, "echo": True}
    whole = server.complete([ABC, "Once"], **fields)
    assert [(choice.index, choice.text[0]) for choice in whole.choices] == list(enumerate("AAAOOO"))
    assert len({choice.text for choice in whole.choices}) > 2
    assert whole.usage.prompt_tokens == 9
    texts, offsets = [""] * 6, [[] for _ in range(6)]
    for chunk in server.complete([ABC, "Once"], stream=True, **fields):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        offsets[choice.index] += choice.logprobs.text_offset
    assert texts == [choice.text for choice in whole.choices]
    assert offsets == [choice.logprobs.text_offset for choice in whole.choices]


def test_scoring_as_lm_eval_asks_for_it(server):
    emoji = [47249, 222] * 4
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1}
    abc, faces = (choice.logprobs for choice in server.complete([ABC_IDS, emoji], **fields).choices)
    assert abc.token_logprobs[0] is abc.top_logprobs[0] is None
    assert abc.token_logprobs[1:4] == pytest.approx([-3.3782, -3.6290, -0.6533], abs=1e-3)
    assert (abc.tokens[-2:], abc.text_offset[-2:]) == ([",", " E"], [10, 11])
    assert faces.tokens[:2] == [r"bytes:\xf0\x9f\x98", r"bytes:\x80"]
    assert faces.token_logprobs[-2] == max(faces.top_logprobs[-2].values())
    [ended] = server.complete([ABC_IDS], logit_bias={"50256": 100}, **fields).choices
    assert (ended.finish_reason, len(ended.logprobs.token_logprobs)) == ("stop", 9)


@pytest.mark.parametrize("include_usage", [False, True])
def test_stream_options(server, include_usage):
    options = {"include_usage": include_usage, "continuous_usage_stats": True, "include_obfuscation": True}
    chunks = list(server.complete(ABC, max_tokens=2, stream=True, stream_options=options))
    assert {chunk.usage is not None for chunk in chunks} == {include_usage}


def test_without_max_tokens_an_answer_ends_before_it_has_too_many_logprobs():
    params = SamplingParams(logprobs=20)
    sequences = [SimpleNamespace(params=params, prompt_top=None, prompt_len=9, max_len=131_072) for _ in range(2)]
    _limit_logprobs([SimpleNamespace(completions=[SimpleNamespace(sequence=each) for each in sequences])])
    assert [each.max_len for each in sequences] == [9 + limits.LOGPROBS_IN_ALL // 42] * 2


def test_byte_tokens_keep_distinct_names(server):
    [choice] = server.complete([47249], logprobs=20, max_tokens=1).choices
    assert len(choice.logprobs.top_logprobs[0]) == 20


def test_vllms_extra_fields(server):
    extra = {"stop_token_ids": [376], "return_token_ids": True, "prompt_logprobs": 0, "top_k": -1, "min_p": 0}
    [choice] = server.complete(ABC, extra=extra).choices
    assert (choice.token_ids, choice.stop_reason, choice.prompt_token_ids) == ([412, 11, 376], 376, ABC_IDS)
    assert choice.prompt_logprobs[1]["11"]["logprob"] == pytest.approx(-3.3782, abs=1e-3)


def test_sharp_sampling_gives_finite_numbers(server):
    body = {"prompt": ABC, "temperature": 0.01, "top_p": 0.3, "logprobs": 5, "max_tokens": 2}
    answer = json.loads(server.http.post("/v1/completions", json=body).text, parse_constant=pytest.fail)
    values = [value for top in answer["choices"][0]["logprobs"]["top_logprobs"] for value in top.values()]
    assert len(values) == 10
    assert all(map(math.isfinite, values))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt"),
        ({"prompt": [50257]}, "50257"),
        ({"prompt": ["a", 1]}, "Prompt 1"),
        ({"prompt": [1] * 1020, "max_tokens": 5}, "1024"),
        ({"prompt": "a" * 1_000_000}, "characters"),
        ({"prompt": ["a"] * (limits.SEQUENCES + 1)}, "sequences"),
        ({"prompt": "\ud800"}, "JSON"),
        ({"logit_bias": {"50257": 1}}, "50257"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": limits.N + 1}, "128"),
        ({"prompt": ["a"] * 16, "stop_token_ids": list(range(49_152))}, "49152 ids for each of 16"),
        ({"n": limits.N, "logit_bias": dict.fromkeys(range(49_152), 1)}, "49152 ids for each of 128"),
        (dict.fromkeys(range(5000), 1), "5001 fields"),
        ({"metadata": [[]] * limits.CONTAINERS}, "objects and arrays"),
        ({"logprobs": 101}, "100"),
        ({"logprobs": 100, "n": limits.N, "max_tokens": 1000}, "log-probabilities"),
        ({"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "64"),
        ({"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "1024"),
        ({"suffix": "end"}, "suffix is not supported"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(limits.DEPTH)}}}, "deep"),
        ({"structured_outputs": {"json": {"$ref": "other.json"}}}, "other.json"),
        ({"structured_outputs": {"regex": "("}, "stream": True}, "regex"),
    ],
)
def test_a_bad_request_is_refused(server, fields, says):
    response = server.http.post("/v1/completions", content=json.dumps({"prompt": ABC} | fields))
    assert says in refusal(response)["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=lambda body: repr(body[:3]))
def test_a_bad_body_is_refused(server, body):
    refusal(server.http.post("/v1/completions", content=body))


def test_a_large_body_is_refused_announced_or_not(server):
    with server.post_without_reading({}, length=limits.BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    refusal(server.http.post("/v1/completions", content=iter([b" " * (limits.BODY_BYTES + 1)])), 413)


@pytest.mark.parametrize(
    ("path", "prompt"),
    [("/v1/completions", [[1], [1] * 1024]), ("/tokenize", "word " * (3 << 20))],
    ids=["ids", "15MiB"],
)
def test_a_prompt_past_the_context_is_refused_in_openais_words(server, path, prompt):
    error = refusal(server.http.post(path, json={"prompt": prompt}))
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 1024 tokens. However, you requested" in error["message"]
    assert server.http.post("/tokenize", json={"prompt": " word" * 5000}).json()["count"] == 5000


def test_other_refusals_have_the_same_shape(server):
    refusal(server.http.get("/nowhere"), 404)
    refusal(server.http.get("/v1/completions"), 405)
    assert refusal(server.http.post("/v1/completions", json={"prompt": ABC, "top_p": 2}))["param"] == "top_p"
    with pytest.raises(openai.NotFoundError, match="not served here"):
        server.complete(ABC, model="other")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        server.chat()
    with pytest.raises(openai.BadRequestError, match="generates text"):
        server.client.embeddings.create(model="m", input=ABC)
    assert "generates text" in refusal(server.http.post("/v1/rerank", json={}))["message"]


def test_models_and_tokens(server):
    [model] = server.client.models.list().data
    assert (model.id, model.root, model.max_model_len) == ("m", "m", 1024)
    assert server.client.models.retrieve("m") == model
    assert server.http.get("/version").json() == {"version": autodeploy.__version__}
    assert server.http.post("/tokenize", json={"prompt": ABC}).json()["tokens"] == ABC_IDS
    assert server.http.post("/detokenize", json={"tokens": ABC_IDS}).json() == {"prompt": ABC}
    refusal(server.http.post("/detokenize", json={"tokens": [-1]}))
    refusal(server.http.post("/tokenize", json={}))


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}])
def test_the_key_guards_all_but_health(server, headers):
    with httpx.Client(base_url=server.url, headers=headers) as http:
        for path in ["/v1/models", "/metrics", "/tokenize", "/v1/completions", "/docs", "/health/", "/"]:
            refusal(http.get(path), 401)
        assert http.get("/health").status_code == 200


def test_metrics_count_a_request(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]

    def counts():
        return [*map(server.metric, names), server.metric("request_success_total", finished_reason="length")]

    before = counts()
    server.complete(ABC, max_tokens=3, n=2)
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [8, 6, 1, 2]
    assert server.metric("compiles_after_warmup") == 0
    assert server.metric("iteration_tokens_total_sum") > server.metric("iteration_tokens_total_count") > 0
    assert server.metric("prompt_tokens_total", prefix="vllm") == server.metric("prompt_tokens_total")
    stages = [
        server.metric(f"request_{stage}_time_seconds_sum", prefix="vllm") for stage in ("queue", "prefill", "decode")
    ]
    assert min(stages) > 0
    assert sum(stages) < server.metric("e2e_request_latency_seconds_sum")
    eventually(lambda: server.metric("kv_pool_usage_perc", pool="0", kind="full") == 0)


def test_it_is_local_and_logs_no_prompt_or_key(server):
    number = server.complete("a private prompt", max_tokens=1).id.removeprefix("cmpl-")
    line = rf"POST /v1/completions 200 request_id={number} .* prompt_tokens=3 cached_tokens=0 output_tokens=1"
    eventually(lambda: re.search(line, server.log.read_text()))
    server.http.post(f"/v1/completions?key={KEY}", json={"prompt": {"a private prompt": 1}})
    assert server.url.startswith("http://127.0.0.1:")
    assert "private" not in server.log.read_text()
    assert KEY not in server.log.read_text()
