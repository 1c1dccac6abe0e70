"""How often drafts stand, with real weights. The rates depend on the texts and the models, not on the device.

python -m benchmarks.acceptance
"""

from typing import Any

from autodeploy import LLM, SamplingParams

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that tells whether a number is prime.",
    "Give me three tips for a first job interview.",
    "Write a short story about a lighthouse keeper.",
]
CODE = '''def mean_and_spread(values):
    """Return the mean of the values and their standard deviation."""
    if not values:
        raise ValueError("There are no values.")
    total = sum(values)
    mean = total / len(values)
    squares = [(value - mean) ** 2 for value in values]
    return mean, (sum(squares) / len(values)) ** 0.5
'''
EDITS = [
    f"Rename the variable total to summed in this code, and give the whole code again.\n\n```python\n{CODE}```",
    f"Add type annotations to this function, and give the whole code again.\n\n```python\n{CODE}```",
]


def report(name: str, prompts: list[str], drafter: dict[str, Any]) -> None:
    with LLM(LARGE, max_seq_len=512, speculative_config={**drafter, "adaptive": False}) as llm:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=96), use_tqdm=False)
        stats = llm.stats()
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    accepted = stats["accepted_tokens"]
    per_step = tokens / (tokens - accepted)
    print(f"{name}: {accepted} of {stats['drafted_tokens']} drafts stood, {per_step:.2f} tokens a step")


if __name__ == "__main__":
    report("suffix on code edits", EDITS, {"method": "suffix"})
    report("135M for 360M on questions", QUESTIONS, {"model": SMALL})
