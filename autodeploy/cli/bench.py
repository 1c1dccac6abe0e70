"""autodeploy bench"""

import random
import re
import time
from typing import Annotated, Any

from typer import Option

from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table, progress
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import ConfigError

_LATENCIES = {"First token": "first_token_ms", "Inter-token": "inter_token_ms", "Whole request": "request_ms"}


def bench(
    target: Target,
    concurrency: Annotated[int, Option("--concurrency", "--batch", min=1, help="Requests in flight at once.")] = 1,
    requests: Annotated[int | None, Option(min=1, help="Requests in all.", show_default="4 x concurrency")] = None,
    input_len: Annotated[
        str, Option(metavar="N[-M]", help="Prompt tokens: a number, or a range to draw from.")
    ] = "128",
    output_len: Annotated[str, Option(metavar="N[-M]", help="Output tokens, likewise.")] = "128",
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that sum to this.")] = 1.0,
    seed: Annotated[int, Option(help="Seeds the prompts and their lengths.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure latency and throughput on prompts of random tokens."""
    from autodeploy.tools import benchmark

    inputs, outputs = _lengths("--input-len", input_len), _lengths("--output-len", output_len)
    rng = random.Random(seed)
    # Spelt out, so that a model's generation_config.json cannot add work of its own.
    sampling: dict[str, Any] = {"top_k": 0, "min_p": 0.0, "min_tokens": 0, "ignore_eos": True}
    sampling |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    params = [
        SamplingParams(max_tokens=rng.choice(outputs), temperature=temperature, top_p=top_p, **sampling)
        for _ in range(requests or 4 * concurrency)
    ]

    began = time.perf_counter()
    with target.start() as llm:
        startup = time.perf_counter() - began
        if inputs[-1] + outputs[-1] > llm.max_seq_len:
            raise ConfigError(
                f"{inputs[-1]} prompt and {outputs[-1]} output tokens exceed max_seq_len, {llm.max_seq_len}. "
                "Lower --input-len or --output-len."
            )
        prepared = [llm.prepare(rng.choices(range(llm.vocab_size), k=rng.choice(inputs)), each) for each in params]
        timelines = []
        with progress("Measuring", len(prepared)) as advance:
            for timeline in benchmark.run(llm, prepared, concurrency):
                timelines.append(timeline)
                advance()
        stats = llm.stats()

    report = {"model": target.model, "concurrency": concurrency, "startup_seconds": startup}
    report |= benchmark.summarize(timelines)
    report |= {key: stats[key] for key in ("compiles_after_warmup", "preemptions", "prefix_hit_tokens")}
    (print_json if as_json else _print_report)(report)


def _lengths(flag: str, text: str) -> range:
    if match := re.fullmatch(r"([1-9][0-9]{0,8})(?:-([0-9]{1,9}))?", text):
        lengths = range(int(match[1]), int(match[2] or match[1]) + 1)
        if lengths:
            return lengths
    raise ConfigError(f"{flag} takes a positive number such as 128, or a range such as 64-512, not {text!r}.")


def _print_report(report: dict[str, Any]) -> None:
    lines = {
        "Start-up": "{startup_seconds:.1f} s",
        "Requests": "{requests:,} in {seconds:.2f} s, {concurrency:,} at a time",
        "Tokens": "{prompt_tokens:,} in, {output_tokens:,} out",
        "Throughput": "{output_tokens_per_second:,.1f} output tok/s, {total_tokens_per_second:,.1f} with prompts",
        "Preemptions": "{preemptions:,}",
        "Compiles after warm-up": "{compiles_after_warmup}",
    }
    print_table((name, line.format(**report)) for name, line in lines.items())
    print()
    rows = [(name, *(f"{ms:,.2f}" for ms in report[key].values())) for name, key in _LATENCIES.items() if report[key]]
    print_table(rows, header=("Latency, ms", *report["first_token_ms"]))
