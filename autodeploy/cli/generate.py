"""autodeploy generate"""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autodeploy.cli.batch import Batch, prepare
from autodeploy.cli.input_file import read_content, split_lines
from autodeploy.cli.options import Target
from autodeploy.cli.output_file import is_regular
from autodeploy.cli.sampling_options import with_sampling
from autodeploy.cli.terminal import printable
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import ConfigError

if TYPE_CHECKING:
    from autodeploy.engine.request import Request
    from autodeploy.llm import LLM


@with_sampling
def generate(
    target: Target,
    texts: Annotated[list[str] | None, Argument(metavar="PROMPT", help="Texts to continue or answer.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message in the chat template.")] = False,
    images: Annotated[
        list[str] | None, Option("--image", help="A file or URL to show with each prompt, as a chat. Repeatable.")
    ] = None,
    adapter: Annotated[str | None, Option(help="The name, among --lora-modules, of the adapter to use.")] = None,
    source: Annotated[Path | None, Option("--input", help="A JSON Lines file of requests; - is stdin.")] = None,
    output: Annotated[Path | None, Option(help="A JSON Lines file for the results.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep what an interrupted run for --output finished.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, not text.")] = False,
    *,
    params: SamplingParams,
) -> None:
    """Stream the continuation of each prompt, or run a file of requests.

    A sampling option that is not given takes the value in the model's generation_config.json.
    """
    if bool(texts) == bool(source):
        raise ConfigError("Give either prompts after the model, or --input FILE.")
    if resume and not (output and is_regular(output)):
        raise ConfigError("--resume goes on from the .partial file beside --output. Give --output FILE.")
    if source and images:
        raise ConfigError('--image goes with prompts after the model. In a file, put images into the "messages".')
    records = [_record(text, images) for text in texts or []]
    if source:
        Batch(target, _read_requests(source, output), f"{source}:", params, chat, adapter).run(output, resume)
    elif output or as_json:
        lines = {number: json.dumps(record) for number, record in enumerate(records, start=1)}
        Batch(target, lines, "prompt ", params, chat, adapter).run(output, resume)
    else:
        with target.start() as llm:
            _stream_text(llm, [prepare(llm, record, params, chat, adapter) for record in records])


def _record(text: str, images: list[str] | None) -> dict[str, object]:
    if not images:
        return {"prompt": text}
    parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}


def _read_requests(source: Path, output: Path | None) -> dict[int, str]:
    content = read_content(source)
    lines = split_lines(content, source)
    # By content, since the file may have come through a link, a redirection or a pipe.
    if output and output.is_file() and output.stat().st_size == len(content) and output.read_bytes() == content:
        raise ConfigError(f"--output would replace the input file, {output}. Name another file.")
    return lines


def _stream_text(llm: "LLM", requests: list["Request"]) -> None:
    """All run together. The first unfinished one streams, and the others wait their turn to print."""
    shown = printable if sys.stdout.isatty() else str  # A prompt can make a model write a terminal's control codes.
    turn = 0
    printed = 0
    with closing(llm.stream(requests)) as updates:
        for _ in updates:
            while turn < len(requests):
                result = requests[turn].output
                text = result.outputs[0].text
                print(shown(text[printed:]), end="\n" if result.finished else "", flush=True)
                printed = len(text)
                if not result.finished:
                    break
                turn += 1
                printed = 0
                if turn < len(requests):
                    print()
