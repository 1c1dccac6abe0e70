"""A classifier's routes, on an engine in this process."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from fastapi.testclient import TestClient
from transformers import AutoModelForSequenceClassification

from autodeploy.configs.schema import ServerConfig
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.service import Service
from tests.helpers import deploy, random_tokens, save_model
from tests.server.running import refusal
from tests.tiny import tiny_config


def test_classify_and_pooling_give_transformers_probabilities(tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    config = tiny_config("llama", initializer_range=0.2, num_hidden_layers=1, id2label=labels)
    model = save_model(tmp_path, config, auto_class=AutoModelForSequenceClassification)
    deployment = deploy(tmp_path)._deployment
    thread = ThreadPoolExecutor(1)
    engine = SimpleNamespace(
        intake=deployment._intake,
        adapters=deployment.catalog,
        stats=lambda timeout: deployment.stats(),
        call=lambda function, *arguments: thread.submit(function, deployment, *arguments),
    )
    http = TestClient(with_exchanges(create_app(Service(engine, "m", ServerConfig()))))

    prompts = [random_tokens(9, seed) for seed in range(3)]
    classified = http.post("/classify", json={"input": prompts}).json()["data"]
    pooled = http.post("/pooling", json={"input": prompts, "use_activation": False}).json()["data"]
    for prompt, item, raw in zip(prompts, classified, pooled, strict=True):
        logits = model(torch.tensor([prompt])).logits[0]
        assert (item["label"], item["num_classes"]) == (labels[logits.argmax().item()], 3)
        assert item["probs"] == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)
        assert raw["data"] == pytest.approx(logits.tolist(), abs=1e-4)
    assert "one label" in refusal(http.post("/score", json={"queries": "a", "documents": "b"}))["message"]
    assert "is a classifier" in refusal(http.post("/v1/embeddings", json={"input": "a"}))["message"]
