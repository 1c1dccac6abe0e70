"""A few steps of reinforcement learning: AutoDeploy samples the rollouts, and transformers trains on them.

    python examples/reinforce.py --steps 20

The reward is for short words, and the update is GRPO's without a penalty. After each step the engine takes the
trainer's weights in place. Its log-probabilities must then be the trainer's, or the gradients would be for another
policy.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from autodeploy import LLM, RequestOutput, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time"


class Report(NamedTuple):
    reward: float
    mismatch: float  # This is the largest difference between the engine's and the trainer's log-probability of a token.
    change: float  # This is the same between the trainer's before and after its step.


def reward(text: str) -> float:
    return -len(text) / max(len(text.split()), 1)


def trainer_logprobs(trainer: PreTrainedModel, rollouts: RequestOutput) -> Tensor:
    """[rollouts, new tokens]"""
    prompt = rollouts.prompt_token_ids
    tokens = torch.tensor([prompt + each.token_ids for each in rollouts.outputs], device=trainer.device)
    new_tokens = tokens[:, len(prompt) :]
    logits = trainer(tokens[:, :-1], logits_to_keep=new_tokens.shape[1], use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, new_tokens[..., None])[..., 0]


def engine_logprobs(rollouts: RequestOutput) -> Tensor:
    return torch.tensor(
        [
            [row[token].logprob for token, row in zip(each.token_ids, each.logprobs, strict=True)]
            for each in rollouts.outputs
        ]
    )


def train(steps: int, group: int, new_tokens: int, learning_rate: float) -> Iterator[Report]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    optimizer = torch.optim.SGD(trainer.parameters(), learning_rate)
    params = SamplingParams(n=group, max_tokens=new_tokens, ignore_eos=True, logprobs=0)
    # The model's own generation settings could make the engine sample from another distribution than the trainer's.
    with LLM(MODEL, generation_config="neutral", enable_sleep_mode=True, max_seq_len=256, seed=0) as llm:
        for _ in range(steps):
            [rollouts] = llm.generate(PROMPT, params, use_tqdm=False)
            llm.sleep(level=2)  # The trainer has the GPU's memory now.

            rewards = torch.tensor([reward(each.text) for each in rollouts.outputs], device=device)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            logprobs = trainer_logprobs(trainer, rollouts)
            loss = -(advantages[:, None] * logprobs).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                change = (trainer_logprobs(trainer, rollouts) - logprobs).abs().max()
                mismatch = (logprobs.cpu() - engine_logprobs(rollouts)).abs().max()

            torch.cuda.empty_cache()
            llm.wake_up()
            llm.update_weights(trainer.named_parameters())
            yield Report(float(rewards.mean()), float(mismatch), float(change))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--group", type=int, default=8, help="rollouts in each step")
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=0.0003)
    for step, report in enumerate(train(**vars(parser.parse_args()))):
        print(f"step {step}: reward {report.reward:.2f}, log-probabilities off by {report.mismatch:.1e}")
