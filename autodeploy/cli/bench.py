"""autodeploy bench"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from autodeploy.cli.bench_dataset import read_dataset
from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table, progress
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.tools.benchmark.workload import Workload

if TYPE_CHECKING:
    from autodeploy.tools.benchmark.timeline import Timeline

log = logging.getLogger("autodeploy")

Report = dict[str, Any]

# The defaults of --input-len, --output-len, --turns and --shared-len.
_WORKLOADS = {"single": ("128", "128", 1, 0), "agent": ("64-512", "32-128", 8, 8192)}
_SECONDS_AT_A_RATE = 10
_LATENCIES = {
    "First token": "first_token_ms",
    "First token of a follow-up": "follow_up_ms",
    "Inter-token": "inter_token_ms",
    "Per output token": "per_output_token_ms",
    "Whole request": "request_ms",
}


def bench(
    target: Target,
    concurrency: Annotated[
        int | None,
        Option("--concurrency", "--batch", "--max-concurrency", min=1, help="Clients at once: 1, or at a rate all."),
    ] = None,
    requests: Annotated[
        int | None,
        Option("--requests", "--num-prompts", min=1, help="Clients in all.", show_default="4 x concurrency"),
    ] = None,
    request_rate: Annotated[float | None, Option(help="Clients that arrive each second, at random times.")] = None,
    workload: Annotated[
        Literal["single", "agent"], Option(help="agent is 8 short turns on 8,192 shared tokens.")
    ] = "single",
    input_len: Annotated[
        str | None, Option(metavar="N[-M]", help="New prompt tokens in a turn: a number, or a range to draw from.")
    ] = None,
    output_len: Annotated[str | None, Option(metavar="N[-M]", help="Output tokens, likewise.")] = None,
    turns: Annotated[int | None, Option(min=1, help="Requests from a client, each continuing the last.")] = None,
    shared_len: Annotated[int | None, Option(min=0, help="Tokens that all clients' prompts start with.")] = None,
    dataset: Annotated[Path | None, Option(metavar="FILE", help="Prompts from JSON Lines or ShareGPT's JSON.")] = None,
    url: Annotated[str | None, Option(help="Measure this OpenAI-compatible server, not a model of our own.")] = None,
    api_key: Annotated[str | None, Option(envvar="AUTODEPLOY_BENCH_API_KEY", help="The key for --url.")] = None,
    ignore_eos: Annotated[bool, Option(help="Make every answer its full length.")] = True,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that sum to this.")] = 1.0,
    seed: Annotated[int, Option(help="Seeds the prompts, their lengths and their times.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure latency and throughput, on prompts of random tokens or on a data set."""
    if request_rate is not None and not request_rate > 0:
        raise ConfigError(f"--request-rate takes a positive number, not {request_rate}.")
    if dataset and (input_len or turns or shared_len or workload != "single"):
        raise ConfigError("--dataset has the prompts. Leave out --input-len, --turns, --shared-len and --workload.")
    prompts = read_dataset(dataset) if dataset else []
    if not request_rate:
        concurrency = concurrency or 1
    usual_input, usual_output, usual_turns, usual_shared = _WORKLOADS[workload]
    work = Workload(
        sessions=requests or len(prompts) or _usual_sessions(concurrency, request_rate),
        input_lens=_lengths("--input-len", input_len or usual_input),
        output_lens=_lengths("--output-len", output_len or usual_output),
        turns=turns or usual_turns,
        shared_len=usual_shared if shared_len is None else shared_len,
        rate=request_rate,
        dataset=prompts,
        seed=seed,
    )
    if prompts and work.sessions > len(prompts):
        log.warning("The %d prompts are used more than once, so a prefix cache will supply the repeats.", len(prompts))
    params = SamplingParams(temperature=temperature, top_p=top_p, ignore_eos=ignore_eos)
    if url:
        report = _measure_server(target, work, params, concurrency, url, api_key)
    else:
        report = _measure_engine(target, work, params, concurrency)
    report |= {"concurrency": concurrency, "request_rate": request_rate if request_rate != math.inf else "inf"}
    (print_json if as_json else _print_report)(report)
    raise Exit(1 if report.get("failed") else 0)


def _usual_sessions(concurrency: int | None, rate: float | None) -> int:
    if concurrency:
        return 4 * concurrency
    return math.ceil(min(_SECONDS_AT_A_RATE * (rate or 1), 1000))


def _measure_engine(target: Target, work: Workload, params: SamplingParams, concurrency: int | None) -> Report:
    config = target.config
    from autodeploy.tools.benchmark.local import LocalRun
    from autodeploy.tools.benchmark.timeline import summarize

    began = time.perf_counter()
    with target.start() as llm:
        startup = time.perf_counter() - began
        if not work.dataset and work.longest_prompt + work.output_lens[-1] > llm.max_seq_len:
            raise ConfigError(
                f"{work.longest_prompt} prompt and {work.output_lens[-1]} output tokens exceed max_seq_len, "
                f"{llm.max_seq_len}. Lower --input-len, --output-len, --turns or --shared-len."
            )
        # With every field set, the model's generation_config.json cannot add work of its own.
        run = LocalRun(llm, work.draw(range(llm.vocab_size)), params.with_defaults({}), concurrency)
        with _collecting(work) as (timelines, finished):
            run.run(finished)
        stats = llm.stats()
    report = {"model": config.model, "startup_seconds": startup, **summarize(timelines)}
    return report | {key: stats[key] for key in ("compiles_after_warmup", "preemptions", "prefix_hit_tokens")}


def _measure_server(
    target: Target, work: Workload, params: SamplingParams, concurrency: int | None, url: str, api_key: str | None
) -> Report:
    from autodeploy.tools.benchmark.remote import TOKEN_IDS, RemoteRun
    from autodeploy.tools.benchmark.timeline import summarize

    if unused := [name for name in target.settings.arguments if name != "model"]:
        raise ConfigError(f"With --url no model is started here, so {unused[0]} has no effect. Leave it out.")
    settings = target.settings.alone
    model = target.argument or (settings.server.names(settings.model)[0] if settings.model else None)
    fields = {"temperature": params.temperature, "top_p": params.top_p}
    run = RemoteRun(url, api_key, model, fields | ({"ignore_eos": True} if params.ignore_eos else {}))
    with _collecting(work) as (timelines, finished):
        asyncio.run(run.run(work.draw(TOKEN_IDS), concurrency, finished))
    if not timelines:
        raise AutoDeployError(
            f"No request succeeded. {run.failures[0]}\n"
            "A server that takes no token ids needs --dataset, and one that refuses ignore_eos needs --no-ignore-eos."
        )
    if run.failures:
        log.error(
            "%d requests failed, and the figures leave them out. The first: %s", len(run.failures), run.failures[0]
        )
    if run.lacks_usage:
        log.warning("The server reports no usage, so each chunk counts as one token, and a prompt's text as none.")
    if run.lacks_token_ids:
        log.warning("The server does not return token ids, so a follow-up has filler in place of the cached answer.")
    return {"model": run.model, "failed": len(run.failures), **summarize(timelines)}


@contextmanager
def _collecting(work: Workload) -> Iterator[tuple[list["Timeline"], Callable[["Timeline"], None]]]:
    timelines: list[Timeline] = []
    with progress("Measuring", work.sessions * work.turns) as advance:

        def finished(timeline: "Timeline") -> None:
            timelines.append(timeline)
            advance()

        yield timelines, finished


def _lengths(flag: str, text: str) -> range:
    if match := re.fullmatch(r"([1-9][0-9]{0,8})(?:-([0-9]{1,9}))?", text):
        lengths = range(int(match[1]), int(match[2] or match[1]) + 1)
        if lengths:
            return lengths
    raise ConfigError(f"{flag} takes a positive number such as 128, or a range such as 64-512, not {text!r}.")


def _print_report(report: Report) -> None:
    # Each row has the key without which it is left out, and its text.
    rows = {
        "Start-up": ("startup_seconds", "{startup_seconds:.1f} s"),
        "Requests": ("requests", "{requests:,} in {seconds:.2f} s, {requests_per_second:,.2f} a second"),
        "Failed": ("failed", "{failed:,}"),
        "Concurrency": ("concurrency", "{concurrency:,} at a time"),
        "Arrivals": ("request_rate", "{request_rate} a second"),
        "Tokens": ("requests", "{prompt_tokens:,} in, {output_tokens:,} out, {prefix_hit_tokens:,} from the cache"),
        "Throughput": (
            "requests",
            "{output_tokens_per_second:,.1f} output tok/s, {total_tokens_per_second:,.1f} with prompts",
        ),
        "Preemptions": ("preemptions", "{preemptions:,}"),
        "Compiles after warm-up": ("compiles_after_warmup", "{compiles_after_warmup}"),
    }
    print_table((name, text.format(**report)) for name, (key, text) in rows.items() if report.get(key) is not None)
    print()
    table = [(name, *(f"{ms:,.2f}" for ms in report[key].values())) for name, key in _LATENCIES.items() if report[key]]
    print_table(table, header=("Latency, ms", *report["first_token_ms"]))
