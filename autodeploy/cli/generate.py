"""autodeploy generate"""

import dataclasses
import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autodeploy.cli.input_file import Record, parse_line, read_lines
from autodeploy.cli.options import Target
from autodeploy.cli.output_file import results
from autodeploy.cli.sampling_options import with_sampling
from autodeploy.cli.terminal import progress, say
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from autodeploy.engine.request import Request
    from autodeploy.llm import LLM


@with_sampling
def generate(
    target: Target,
    texts: Annotated[list[str] | None, Argument(metavar="PROMPT", help="Texts to continue or answer.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message in the chat template.")] = False,
    source: Annotated[Path | None, Option("--input", help="A JSON Lines file of requests; - is stdin.")] = None,
    output: Annotated[Path | None, Option(help="A JSON Lines file for the results.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, not text.")] = False,
    *,
    params: SamplingParams,
) -> None:
    """Stream the continuation of each prompt, or run a file of requests.

    A sampling option that is not given takes the value in the model's generation_config.json.
    """
    if bool(texts) == bool(source):
        raise ConfigError("Give either prompts after the model, or --input FILE.")
    if source and output and source.is_file() and output.is_file() and source.samefile(output):
        raise ConfigError(f"--output would replace the input file, {source}. Name another file.")
    if source:
        _run_batch(target, read_lines(source), f"{source}:", output, params, chat)
    elif output or as_json:
        lines = {number: json.dumps({"prompt": prompt}) for number, prompt in enumerate(texts or [], start=1)}
        _run_batch(target, lines, "prompt ", output, params, chat)
    else:
        with target.start() as llm:
            _stream_text(llm, [_prepare(llm, {"prompt": prompt}, params, chat) for prompt in texts or []])


def _prepare(llm: "LLM", record: Record, defaults: SamplingParams, chat: bool) -> "Request":
    """A request's own sampling fields win over the flags."""
    given = {key: value for key, value in record.items() if value is not None and key != "id"}
    prompt, messages, tools = (given.pop(key, None) for key in ("prompt", "messages", "tools"))
    if (prompt is None) == (messages is None):
        keys = ", ".join(map(repr, record)) or "none"
        raise RequestError(f'A request needs a value for either "prompt" or "messages". Its keys are {keys}.')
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


def _stream_text(llm: "LLM", requests: list["Request"]) -> None:
    """All run together. The first unfinished one streams, and the others wait their turn to print."""
    turn = printed = 0
    with closing(llm.stream(requests)) as updates:
        for _ in updates:
            while turn < len(requests):
                result = requests[turn].output
                print(result.outputs[0].text[printed:], end="\n" if result.finished else "", flush=True)
                printed = len(result.outputs[0].text)
                if not result.finished:
                    break
                turn, printed = turn + 1, 0
                if turn < len(requests):
                    print()


def _run_batch(
    target: Target, lines: dict[int, str], where: str, output: Path | None, params: SamplingParams, chat: bool
) -> None:
    requests: dict[str, tuple[Request, Record]] = {}
    failed = 0

    def fail(label: Record, error: Exception) -> None:
        nonlocal failed
        failed += 1
        say(f"{where}{label['line']}: {error}")
        write({**label, "error": str(error)})

    # The output comes first, so that a wrong path costs no start-up.
    with results(output) as write, target.start() as llm:
        for number, line in lines.items():
            label: Record = {"line": number}
            try:
                record = parse_line(line)
                label |= {"id": record["id"]} if "id" in record else {}
                request = _prepare(llm, record, params, chat)
                requests[request.output.request_id] = request, label
            except RequestError as error:
                fail(label, error)
        updates = llm.stream([request for request, _ in requests.values()], keep_going=True)
        with progress("Generating", len(requests)) as advance, closing(updates):
            for result in (each for each in updates if each.finished):
                request, label = requests[result.request_id]
                if request.error:
                    fail(label, request.error)
                else:
                    fields = dataclasses.asdict(result)
                    del fields["request_id"], fields["finished"]
                    write(label | fields)
                advance()
        if failed == len(lines):
            raise RequestError("No request could run.")
    if failed:
        raise RequestError(f"{failed} of {len(lines)} requests could not run. The rest have results.")
