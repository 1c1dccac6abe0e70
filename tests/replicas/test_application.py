"""What needs no running Ray."""

import pytest
import torch

from autodeploy import ConfigError
from autodeploy.configs.layers import load_config

pytest.importorskip("ray")

from autodeploy.replicas.application import Arguments, build
from autodeploy.replicas.router import PREFIX_LENGTH, prefix_key
from autodeploy.replicas.run import _gpus


def key(**request):
    return prefix_key(request)


def chat(*texts):
    roles = ["system", "user", "assistant", "user"]
    return key(messages=[{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])


def test_the_key_follows_the_start_of_the_prompt_alone():
    long = "x" * PREFIX_LENGTH
    assert key(prompt=long + "a", seed=1) == key(seed=2, prompt=long + "b") != key(prompt="y" + long)
    assert chat("Be brief.", "Hi") == chat("Be brief.", "Hi", "Hello", "Why?") != chat("Be brief.", "Ho")
    billed = [key(system=[{"text": f"x-anthropic-billing-header: {n}"}, {"text": "a"}], messages=[]) for n in (1, 2)]
    assert billed[0] == billed[1] != key(system=[{"text": "b"}], messages=[])
    assert key(instructions="a", input="b") != key(instructions="c", input="b")
    assert chat(long, "Hi") == chat(long, "Ho")


@pytest.mark.parametrize("body", [None, [], {"prompt": 5}, {"input": ["a"]}])
def test_a_body_without_a_prompt_has_no_key(body):
    assert prefix_key(body) == ""


@pytest.mark.parametrize(("settings", "gpus"), [({}, 1), ({"world_size": 4}, 4), ({"device": "cpu"}, 0)])
def test_a_replica_reserves_a_gpu_for_each_rank(settings, gpus, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_API_KEY", "secret")
    engines, api_key, *_ = build(
        Arguments(model="any/model", replicas=3, settings=settings)
    )._bound_deployment.init_args
    deployment = engines._bound_deployment
    assert (deployment.num_replicas, deployment.ray_actor_options["num_gpus"], api_key) == (3, gpus, "secret")


def test_one_named_gpu_is_refused():
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        build(Arguments(model="any/model", settings={"device": "cuda:1"}))


def test_too_few_gpus_are_refused_rather_than_waited_for(monkeypatch):
    monkeypatch.setattr("autodeploy.replicas.run.choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    config = load_config("any/model", None, {"world_size": 2})
    assert _gpus(config, 2) == 4
    with pytest.raises(ConfigError, match="need 6 GPUs, but torch sees 4"):
        _gpus(config, 3)
