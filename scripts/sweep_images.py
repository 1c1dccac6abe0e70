"""Show pictures to a tiny random model of every image-text type in transformers, and compare it with transformers.

    python -m scripts.sweep_images [--jobs N] [TYPE ...]

Many types' processors need torchvision. A run over all types rewrites the lists in docs/models.md. It exits 1 if any
type is wrong or crashes.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from autodeploy import LLM, AutoDeployError
from scripts.sweep_models import MOST_PARAMETERS, PAGE, Outcomes, names, sweep, table
from tests.tiny import tiny_config
from tests.tiny_vision import errors, expected_logprobs, generate, requests, save_image_text

START = "<!-- Written by scripts/sweep_images.py. -->\n"
END = "<!-- The end of what it writes. -->\n"


def outcome(model_type: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            with torch.device("meta"):
                skeleton = transformers.AutoModelForImageTextToText.from_config(tiny_config(model_type))
            if skeleton.num_parameters() > MOST_PARAMETERS:
                return "untested: it has no tiny config"
            model, processor, marker = save_image_text(Path(folder), model_type)
            given = requests(marker)
            tokens, logprobs = expected_logprobs(model, processor, *given[0])
            if not logprobs.isfinite().all():
                return "untested: transformers gives no usable logits at a tiny size"
        except Exception as error:
            return f"untested: {type(error).__name__}: {error}"
        try:
            length = len(tokens) + 32
            steps = {"max_seq_len": length, "max_num_tokens": length // 2 + 8}
            llm = LLM(folder, device="cpu", generation_config="neutral", **steps)
            results = generate(llm, given)
        except AutoDeployError as error:
            cause = re.search(r"takes no images, since (.*?)(?: \(|\. Leave)", str(error), re.DOTALL)
            return f"refused: {cause[1]}" if cause else f"refused: the model as a whole: {error}"
        try:
            return "matches" if errors(results, given, model, processor).abs().max() < 1e-3 else "WRONG"
        except AssertionError:
            return "WRONG: other tokens"


def section(found: Outcomes) -> str:
    by_kind = defaultdict(list)
    for name, result in found.items():
        kind, _, cause = result.partition(": ")
        by_kind[f"Refused, since {cause.partition(':')[0]}" if kind == "refused" else kind.capitalize()].append(name)
    untested = by_kind.pop("Untested", [])
    rows = [[kind.replace("Refused, since the model", "Refused"), names(by_kind[kind])] for kind in sorted(by_kind)]
    rest = textwrap.fill(f"The sweep has no working tiny model and processor of {names(untested)}.", 120)
    return "\n".join(["", table([f"On transformers {transformers.__version__}", "Types"], *rows), rest, "", ""])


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
