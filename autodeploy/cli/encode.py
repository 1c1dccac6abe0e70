"""autodeploy encode"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autodeploy.cli.input_file import check_encoding, read_lines
from autodeploy.cli.options import Target
from autodeploy.cli.terminal import json_line, say
from autodeploy.errors import ConfigError, RequestError


def encode(
    target: Target,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="Texts to embed or classify.")] = None,
    source: Annotated[Path | None, Option("--input", help="A file with one text on each line; - is stdin.")] = None,
    pooling: Annotated[str | None, Option(help="mean, cls, last or none, in place of the model's own.")] = None,
    normalize: Annotated[bool | None, Option("--normalize/--no-normalize", help="Scale to length 1.")] = None,
    truncate_prompt_tokens: Annotated[
        int | None, Option(help="Cut each text to so many tokens; -1 is the model's limit. Else a longer one fails.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print each text with its result, as JSON Lines.")] = False,
) -> None:
    """Print an embedding or class logits for each text, one JSON list on each line."""
    if bool(texts) == bool(source):
        raise ConfigError("Give either texts after the model, or --input FILE.")
    lines = read_lines(source, "texts") if source else dict(enumerate(texts or [], start=1))
    errors = {}
    tokenized = []
    with target.start() as llm:
        for number, line in lines.items():
            try:
                check_encoding(line)
                tokenized.append(llm.encoder_ids(line, truncate_prompt_tokens))
            except RequestError as error:
                if not source or error.param == "truncate_prompt_tokens":
                    raise
                errors[number] = str(error)
                say(f"{source}:{number}: {error}")
        results = iter(llm.encode(tokenized, pooling, normalize))
    for number, line in lines.items():
        # A bad line keeps its place, so that the others still match their texts.
        data = None if number in errors else next(results).data.tolist()
        record = {"line": number, "error": errors[number]} if data is None else {"text": line, "data": data}
        print(json_line(record if as_json else data), end="")
    if errors:
        raise RequestError(f"{len(errors)} of {len(lines)} texts could not be read. The rest have results.")
