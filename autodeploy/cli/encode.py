"""autodeploy encode"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autodeploy.cli import batch_file
from autodeploy.cli.options import Target
from autodeploy.errors import ConfigError


def encode(
    target: Target,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="Texts to embed or classify.")] = None,
    source: Annotated[Path | None, Option("--input", help="A file with one text on each line; - is stdin.")] = None,
    pooling: Annotated[str | None, Option(help="mean, cls, last or none, in place of the model's own.")] = None,
    normalize: Annotated[bool | None, Option("--normalize/--no-normalize", help="Scale to length 1.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print each text with its result, as JSON Lines.")] = False,
) -> None:
    """Print an embedding or class logits for each text, one JSON list on each line."""
    if bool(texts) == bool(source):
        raise ConfigError("Give either texts after the model, or --input FILE.")
    texts = list(batch_file.read_lines(source).values()) if source else texts
    with target.start() as llm:
        for result in llm.encode(texts or [], pooling, normalize):
            data = result.data.tolist()
            print(json.dumps({"text": result.prompt, "data": data} if as_json else data, ensure_ascii=False))
