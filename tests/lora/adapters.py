"""Random adapters, and a comparison of a mixed batch with PEFT's own forward pass."""

import torch

from autodeploy import LoRARequest
from autodeploy.tools.check import reported
from tests.helpers import all_logprobs, greedy, random_tokens
from tests.model.test_adapters import train


def adapters(base, folder, *configs):
    """A request and PEFT's model for each config, and then no request and the base model."""
    models = [train(base, config, folder / str(number)) for number, config in enumerate(configs)]
    requests = [LoRARequest(str(number), number + 1, folder / str(number)) for number in range(len(configs))]
    return [*zip(requests, models, strict=True), (None, base[1])]


def assert_each_matches(llm, pairs, new_tokens=3, **fields):
    """All share one prompt, so that sharing its cached blocks would show."""
    prompt = random_tokens(19)
    params = greedy(new_tokens, **{"logprobs": 5, "prompt_logprobs": 2, **fields})
    results = llm.generate([prompt] * len(pairs), params, False, lora_request=[request for request, _ in pairs])
    for result, (_, model) in zip(results, pairs, strict=True):
        rows, tokens, values = reported(result)
        torch.testing.assert_close(values, all_logprobs(model, result)[rows, tokens], atol=1e-3, rtol=0)
    return results
