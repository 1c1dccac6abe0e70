"""Show pictures to a tiny random model of every image-text type in transformers, and compare it with transformers.

    python -m scripts.sweep_images [--jobs N] [TYPE ...]

Many types need torchvision, and a few timm or num2words. A run over all types rewrites the lists in docs/models.md.
It exits 1 if any type is wrong or crashes.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from autodeploy import LLM, AutoDeployError
from scripts import sweep_models
from scripts.sweep_models import MOST_PARAMETERS, PAGE, Outcomes, names, sweep, table
from tests.tiny_vision import errors, expected_logprobs, generate, image_text_config, requests, save_image_text
from tests.tiny_vision_types import SWEPT

START = "<!-- Written by scripts/sweep_images.py. -->\n"
END = "<!-- The end of what it writes. -->\n"
_MAY_BE_OURS = re.compile(r"\(|config\.json")  # Such a refusal quotes an exception, or names a missing file.


def outcome(model_type: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            model, processor, marker = tiny_model(Path(folder), model_type)
            given = requests(marker)
            length = len(expected_logprobs(model, processor, *given[1])[0])
            with suppress(ValueError):  # It may take only one picture.
                length = max(length, len(expected_logprobs(model, processor, *given[0])[0]))
        except Exception as error:
            return without_a_reference(model_type, folder, f"{type(error).__name__}: {error}")
        try:
            llm = deploy(folder, length)
            facts = llm._deployment.facts.images
            takes_several = isinstance(facts, str) or facts.needs.takes_several
            given = given if takes_several else given[1:]
            results = generate(llm, given)
        except AutoDeployError as error:
            return refusal(error)
        try:
            if not errors(results, given, model, processor).abs().max() < 1e-3:
                return "WRONG"
        except AssertionError:
            return "WRONG: other tokens"
        return "matches" if takes_several else "matches, with one picture in a request"


def tiny_model(folder: Path, model_type: str) -> tuple[Any, Any, str]:
    with torch.device("meta"):
        skeleton = transformers.AutoModelForImageTextToText.from_config(image_text_config(model_type))
    if skeleton.num_parameters() > MOST_PARAMETERS:
        raise ValueError("it has no tiny config")
    return save_image_text(folder, model_type)


def deploy(folder: str, prompt_length: int) -> LLM:
    length = prompt_length + 48
    return LLM(folder, device="cpu", generation_config="neutral", max_seq_len=length, max_num_tokens=length // 2 + 8)


def refusal(error: AutoDeployError) -> str:
    cause = re.search(r"takes no images, since (.*?)(?: \(|\. Leave)", str(error), re.DOTALL)
    return f"refused: {cause[1]}" if cause else f"refused: the model as a whole: {error}"


def without_a_reference(model_type: str, folder: str, failure: str) -> str:
    """A refusal still settles the type, unless it is for what the sweep lacks or has built wrongly."""
    as_text = sweep_models.outcome(model_type)
    if as_text.startswith("refused") and "library" not in as_text:
        return as_text.replace("refused:", "refused: the model as a whole:")
    with suppress(AutoDeployError):
        cause = deploy(folder, 16)._deployment.facts.images
        if isinstance(cause, str) and ("no_reference" in SWEPT.get(model_type, {}) or not _MAY_BE_OURS.search(cause)):
            return f"refused: {cause.partition(' (')[0]}"
    return f"untested: {failure}"


def section(found: Outcomes) -> str:
    by_kind = defaultdict(list)
    for name, result in found.items():
        kind, _, cause = result.partition(": ")
        by_kind[f"Refused, since {cause.partition(':')[0]}" if kind == "refused" else kind.capitalize()].append(name)
    untested = by_kind.pop("Untested", [])
    rows = [[kind.replace("Refused, since the model", "Refused"), names(by_kind[kind])] for kind in sorted(by_kind)]
    parts = [table([f"On transformers {transformers.__version__}", "Types"], *rows)]
    if untested:
        parts.append(
            textwrap.fill(f"The sweep has no working tiny model and processor of {names(untested)}.", 120) + "\n"
        )
    return "\n".join(["", *parts, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    chosen = arguments.types or sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    found = sweep(chosen, outcome, "idefics3", arguments.jobs)
    if not arguments.types:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(before + START + section(found) + END + rest.partition(END)[2])
    return any(result.startswith(("WRONG", "CRASH")) for result in found.values())


if __name__ == "__main__":
    sys.exit(main())
