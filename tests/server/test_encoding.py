import numpy as np
import openai
import pytest

from tests.server.running import refusal, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("log"), "sentence-transformers/all-MiniLM-L6-v2") as running:
        yield running


@pytest.mark.parametrize("encoding_format", ["float", openai.omit])  # left out, the client asks for base64
def test_embeddings(server, encoding_format):
    answer = server.client.embeddings.create(model="m", input=["a", "hello world"], encoding_format=encoding_format)
    assert [each.index for each in answer.data] == [0, 1]
    assert answer.data[1].embedding[:3] == pytest.approx([-0.0345, 0.0310, 0.0067], abs=1e-4)
    assert np.linalg.norm(answer.data[1].embedding) == pytest.approx(1)
    assert answer.usage.prompt_tokens == 7


def test_rerank_gives_the_best_first(server):
    documents = ["Stocks fell.", {"text": "A cat sleeps."}, "A dog sleeps."]
    answer = server.http.post("/v1/rerank", json={"query": "A cat sleeps.", "documents": documents, "top_n": 2}).json()
    assert [each["index"] for each in answer["results"]] == [1, 2]
    assert answer["results"][0] == {"index": 1, "relevance_score": pytest.approx(1), "document": documents[1]}


@pytest.mark.parametrize(
    ("path", "body", "says"),
    [
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": 5}, "must be"),
        ("/v1/embeddings", {"input": [10**6]}, "token id"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "dimensions is not supported"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "documents"),
        ("/v1/completions", {"prompt": "a"}, "does not generate"),
    ],
)
def test_a_bad_request_is_refused(server, path, body, says):
    assert says in refusal(server.http.post(path, json=body))["message"]
    assert server.metric("num_requests_running") == 0
