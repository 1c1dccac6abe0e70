"""autodeploy generate"""

import dataclasses
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autodeploy.cli import batch_file
from autodeploy.cli.batch_file import Record
from autodeploy.cli.options import Target
from autodeploy.cli.terminal import progress, say
from autodeploy.errors import ConfigError, RequestError
from autodeploy.sampling_params import SamplingParams

if TYPE_CHECKING:
    from autodeploy.job import Job
    from autodeploy.llm import LLM


def generate(
    target: Target,
    prompts: Annotated[list[str] | None, Argument(metavar="PROMPT", help="Texts to continue or answer.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message in the chat template.")] = False,
    source: Annotated[Path | None, Option("--input", help="A JSON Lines file of requests; - is stdin.")] = None,
    output: Annotated[Path | None, Option(help="A JSON Lines file for the results.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, not text.")] = False,
    max_tokens: Annotated[int | None, Option(help="Stop after this many new tokens.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that sum to this.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens; 0 is all.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens below this fraction of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens already seen.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Run on past end-of-sequence.")] = False,
) -> None:
    """Stream the continuation of each prompt, or run a file of requests.

    A sampling option that is not given takes the value in the model's generation_config.json.
    """
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    if bool(prompts) == bool(source):
        raise ConfigError("Give either prompts after the model, or --input FILE.")
    if source and output and source.is_file() and output.is_file() and source.samefile(output):
        raise ConfigError(f"--output would replace the input file, {source}. Name another file.")
    if source:
        _run_batch(target, batch_file.read_lines(source), f"{source}:", output, params, chat)
    elif output or as_json:
        _run_batch(target, batch_file.as_lines(prompts or []), "prompt ", output, params, chat)
    else:
        with target.start() as llm:
            _stream_text(llm, [_prepare(llm, {"prompt": prompt}, params, chat) for prompt in prompts or []])


def _prepare(llm: "LLM", request: Record, defaults: SamplingParams, chat: bool) -> "Job":
    """A request's own sampling fields win over the flags."""
    given = {key: value for key, value in request.items() if value is not None and key != "id"}
    prompt, messages, tools = (given.pop(key, None) for key in ("prompt", "messages", "tools"))
    if (prompt is None) == (messages is None):
        raise RequestError('A request needs a value for either "prompt" or "messages".')
    # pandas writes 12.0 for 12 in a column with gaps.
    given |= {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    params = SamplingParams(**vars(defaults) | given)
    if chat and messages is None:
        messages = [{"role": "user", "content": prompt}]
    if messages is not None:
        return llm.prepare_chat(messages, params, tools=tools)
    if tools is not None:
        raise RequestError('"tools" needs "messages" or --chat.')
    return llm.prepare(prompt, params)


def _stream_text(llm: "LLM", jobs: list["Job"]) -> None:
    """All run together. The first unfinished one streams, and the others wait their turn to print."""
    turn = printed = 0
    with closing(llm.stream(jobs)) as updates:
        for _ in updates:
            while turn < len(jobs):
                result = jobs[turn].output
                print(result.outputs[0].text[printed:], end="\n" if result.finished else "", flush=True)
                printed = len(result.outputs[0].text)
                if not result.finished:
                    break
                turn, printed = turn + 1, 0
                if turn < len(jobs):
                    print()


def _run_batch(
    target: Target, lines: dict[int, str], where: str, output: Path | None, params: SamplingParams, chat: bool
) -> None:
    jobs: list[Job] = []
    labels: dict[str, Record] = {}
    # The output comes first, so that a wrong path costs no start-up.
    with batch_file.results(output) as write, target.start() as llm:
        for number, line in lines.items():
            label: Record = {"line": number}
            try:
                request = batch_file.parse_line(line)
                label |= {"id": request["id"]} if "id" in request else {}
                jobs.append(_prepare(llm, request, params, chat))
                labels[jobs[-1].output.request_id] = label
            except RequestError as error:
                say(f"{where}{number}: {error}")
                write({**label, "error": str(error)})
        if not jobs:
            raise RequestError("No request could run.")
        with progress("Generating", len(jobs)) as advance, closing(llm.stream(jobs)) as updates:
            for result in updates:
                if result.finished:
                    fields = dataclasses.asdict(result)
                    del fields["request_id"], fields["finished"]
                    write(labels[result.request_id] | fields)
                    advance()
    if len(jobs) < len(lines):
        raise RequestError(f"{len(lines) - len(jobs)} of {len(lines)} requests could not run. The rest have results.")
