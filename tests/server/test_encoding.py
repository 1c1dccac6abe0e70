import base64
import json

import numpy as np
import openai
import pytest
import torch

from tests.server.running import eventually, refusal, serving

MATRYOSHKA = "--set=model_kwargs.matryoshka_dimensions=[128]"
TEMPLATE = "--chat-template={{ task }} {% for message in messages %}{{ message.content }}{% endfor %}"
VARIABLES = '--default-chat-template-kwargs={"task": "find"}'
LONG = "word " * 300


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = MATRYOSHKA, TEMPLATE, VARIABLES
    with serving(tmp_path_factory.mktemp("log"), "sentence-transformers/all-MiniLM-L6-v2", *flags) as running:
        yield running


@pytest.mark.parametrize("encoding_format", ["float", openai.omit])  # left out, the client asks for base64
def test_embeddings(server, encoding_format):
    answer = server.client.embeddings.create(model="m", input=["a", "hello world"], encoding_format=encoding_format)
    assert [each.index for each in answer.data] == [0, 1]
    assert answer.data[1].embedding[:3] == pytest.approx([-0.0345, 0.0310, 0.0067], abs=1e-4)
    assert np.linalg.norm(answer.data[1].embedding) == pytest.approx(1)
    assert answer.usage.prompt_tokens == 7


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", torch.bfloat16), ("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)],
)
def test_vectors_as_bytes_are_rounded_as_torch_rounds(server, name, dtype):
    def ask(form, **fields):
        body = {"input": ["a", "b"], "encoding_format": form, "embed_dtype": name, **fields}
        return server.http.post("/v1/embeddings", json=body)

    vectors = torch.tensor([each["embedding"] for each in ask("float").json()["data"]])
    expected = [bytes(row.to(dtype).view(torch.uint8).tolist()) for row in vectors]
    assert [base64.b64decode(each["embedding"]) for each in ask("base64").json()["data"]] == expected
    assert ask("bytes_only").content == b"".join(expected)
    raw = ask("bytes", endianness="big")
    for place, little in zip(json.loads(raw.headers["metadata"])["data"], expected, strict=True):
        big = np.frombuffer(raw.content[place["start"] : place["end"]], f">u{dtype.itemsize}").reshape(place["shape"])
        assert big.tolist() == np.frombuffer(little, f"<u{dtype.itemsize}").tolist()


@pytest.mark.parametrize(
    ("path", "body", "key"),
    [
        ("/v1/embeddings", {"input": "a"}, "data"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "data"),
        ("/score", {"text_1": "a", "text_2": "b"}, "data"),
        ("/rerank", {"query": "a", "documents": ["b"]}, "results"),
    ],
)
def test_invocations_finds_the_route_of_a_body(server, path, body, key):
    assert server.http.post("/invocations", json=body).json()[key] == server.http.post(path, json=body).json()[key]


def test_an_error_has_the_type_that_its_routes_clients_know(server):
    types = [refusal(server.http.post(path, json={"input": []}))["type"] for path in ("/v1/embeddings", "/pooling")]
    assert types == ["invalid_request_error", "BadRequestError"]


def test_a_conversation_is_embedded_with_the_servers_template_variables(server):
    chat = {"messages": [{"role": "user", "content": "cats"}], "add_special_tokens": True}
    first, second = (server.http.post("/v1/embeddings", json=body).json() for body in (chat, {"input": "find cats"}))
    assert first["data"] == second["data"]


def test_dimensions_are_the_models_own_or_a_trained_cut(server):
    def vector(**fields):
        return np.array(server.client.embeddings.create(model="m", input="hello", **fields).data[0].embedding)

    whole = vector()
    assert vector(dimensions=384) == pytest.approx(whole)
    assert vector(dimensions=128) == pytest.approx(whole[:128] / np.linalg.norm(whole[:128]), abs=1e-6)


def test_token_ids_and_a_cut_that_is_asked_for_give_the_texts_vector(server):
    bodies = [{"input": "word"}, {"input": [101, 2773, 102]}, {"input": LONG * 1000, "truncate_prompt_tokens": 3}]
    first, *others = (server.http.post("/v1/embeddings", json=body).json()["data"] for body in bodies)
    assert others == [first, first]


def test_pooling_gives_the_embedding_or_a_row_for_each_token(server):
    def pooled(**fields):
        return np.array(server.http.post("/pooling", json={"input": "word " * 40, **fields}).json()["data"][0]["data"])

    rows = pooled(task="token_embed", use_activation=False)  # so large that it is sent in pieces
    assert rows.shape == (42, 384)
    assert pooled(use_activation=False) == pytest.approx(rows.mean(0), abs=1e-5)


@pytest.mark.parametrize(("path", "names"), [("/score", ("queries", "documents")), ("/v1/score", ("text_1", "text_2"))])
def test_score_pairs_queries_with_documents(server, path, names):
    def scores(*texts):
        return [
            each["score"] for each in server.http.post(path, json=dict(zip(names, texts, strict=True))).json()["data"]
        ]

    same, other = scores("cat", ["cat", "tax"])
    assert same == pytest.approx(1) and other < 0.5
    assert scores(["tax", "tax"], ["cat", "tax"]) == pytest.approx([other, same], abs=1e-5)


def test_an_abandoned_request_ends_and_others_do_not_wait_for_it(server):
    with server.post_without_reading({"input": ["word " * 250] * 2048}, path="/v1/embeddings"):
        eventually(lambda: server.metric("num_requests_running") == 2048)
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 200
        assert server.metric("num_requests_running") == 2048
    eventually(lambda: server.metric("request_success_total", finished_reason="abort") == 2048)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_first(server, path):
    documents = ["Stocks fell.", {"text": "A cat sleeps."}, "A dog sleeps."]
    answer = server.http.post(path, json={"query": "A cat sleeps.", "documents": documents, "top_n": 2}).json()
    assert [each["index"] for each in answer["results"]] == [1, 2]
    assert answer["results"][0] == {"index": 1, "relevance_score": pytest.approx(1), "document": documents[1]}


@pytest.mark.parametrize(
    ("path", "body", "says"),
    [
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": 5}, "must be"),
        ("/v1/embeddings", {"input": [101, 10**6, 102]}, "token id"),
        ("/v1/embeddings", {"input": [-1]}, "out of vocabulary"),
        ("/v1/embeddings", {"input": [[15339, 1917]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a", LONG]}, "Prompt 1: This model's maximum context length is 256"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "smaller truncation size"),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}, "truncate_prompt_tokens"),
        ("/pooling", {"input": ["word " * 250] * 200, "task": "token_embed"}, "numbers"),
        ("/classify", {"input": "a"}, "is an embedding model"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "only to 128"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "documents"),
        ("/v1/completions", {"prompt": "a"}, "does not generate"),
    ],
)
def test_a_bad_request_is_refused(server, path, body, says):
    assert says in refusal(server.http.post(path, json=body))["message"]
    assert server.metric("num_requests_running") == 0
