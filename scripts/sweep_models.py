"""Deploy a tiny random model of every causal and image-text type in transformers, and compare it with transformers.

    python -m scripts.sweep_models [--jobs N] [TYPE ...]

It records the outcomes for the installed transformers in sweep_results.json, and rewrites the lists in docs/models.md.
It exits 1 if any type is wrong, crashes, or matched before and does not now.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import textwrap
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from autodeploy import AutoDeployError, CheckpointError
from autodeploy.model.task import Task
from tests.helpers import assert_matches, deploy, random_tokens, reference_logits, save_model
from tests.tiny import tiny_config

RESULTS = Path(__file__).with_name("sweep_results.json")
PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARKER = "<!-- Written by scripts/sweep_models.py from here on. -->\n"
SECONDS = 600
CPU_SECONDS = 60
MOST_PARAMETERS = 100_000_000
PROMPTS = [random_tokens(length, seed=length) for length in (1, 5, 23, 14)]

# The first pattern that a refusal has gives its cause.
CAUSES = {
    "both an encoder and a decoder": "An encoder and a decoder",
    "requires the .* library": "Needs a library that the sweep does not install",
    "sparse attention|indexer|compressed groups": "Sparse attention of another form",
    "adds a bias|mask or a bias": "A bias on the attention scores, other than Inkling's",
    "attention takes": "Attention with further inputs, such as a sink for each token",
    "is not causal|neither causal|Its cache": "A mask that is not causal, windowed or chunked",
    "control flow|depend on their values": "Control flow or shapes that depend on values",
    "another path|only one number|into blocks|depends on the length": "Depends on the sequence's length",
    "ids alone|pixel_values|inputs_embeds": "Needs more than token ids, such as an image",
    "cannot build": "transformers' auto classes do not build it",
    "torch.export fails": "torch.export fails on it",
    "": "Mixes tokens in some other way",
}

Outcomes = dict[str, str]  # By type. Each begins with matches, refused, untested, WRONG or CRASH.

_forking = threading.Lock()  # filelock refuses two forks at once.


def outcome(model_type: str) -> str:
    try:
        config = tiny_config(model_type, initializer_range=0.2)
        config.get_text_config(decoder=True).initializer_range = 0.2
    except Exception as error:
        return f"untested: it has no tiny config ({type(error).__name__})"
    with tempfile.TemporaryDirectory() as folder:
        model = reference(folder, config)
        if model is None or model.config.model_type != model_type:  # Some save only their text model's config.
            config.save_pretrained(folder)
        try:
            limits = {
                "generation_config": "neutral",
                "max_seq_len": None,
                "max_num_tokens": 16,
                "kv_cache_config": {"max_tokens": 256},
            }
            llm = deploy(folder, load_format="dummy" if model is None else "auto", **limits)
        except AutoDeployError as error:
            if isinstance(error, CheckpointError) and model and not reloads(model, folder):
                return "untested: transformers does not load what it saved"
            cause = re.sub(r".*cannot be deployed:\n- |\s*Run it with transformers.*", "", str(error))
            return f"refused: {cause.replace(folder, 'the model')}"
        if model is None:
            return "untested: transformers gives no usable logits at a tiny size"
        try:
            assert_matches(llm, model, [prompt[: llm.max_seq_len - 4] for prompt in PROMPTS], new_tokens=4)
        except AssertionError:
            return "WRONG"
        return "matches"


def reference(folder: str, config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel | None:
    """The saved model, if transformers can run it. With none, only a refusal settles the type."""
    try:
        auto_class = Task.GENERATE.auto_class(config)
        with torch.device("meta"):
            if auto_class.from_config(config).num_parameters() > MOST_PARAMETERS:
                return None
        model = save_model(folder, config, auto_class=auto_class)
        logits = reference_logits(model, PROMPTS[2])
    except Exception:
        return None
    return model if logits.isfinite().all() and logits.std() > 1e-2 else None


def reloads(model: transformers.PreTrainedModel, folder: str) -> bool:
    _, report = type(model).from_pretrained(folder, config=model.config, output_loading_info=True)
    return not report["missing_keys"]


def in_child(model_type: str, judge: Callable[[str], str]) -> str:
    gc.disable()  # The process is short-lived, and tracing makes many objects.
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    return judge(model_type)


def isolated(model_type: str, judge: Callable[[str], str]) -> str:
    """In a fork of this process, which has imported everything, since one type can exhaust time or memory."""
    with _forking:
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool:
        try:
            result = pool.apply_async(in_child, [model_type, judge]).get(SECONDS)
        except multiprocessing.TimeoutError:
            result = f"CRASH: no result in {SECONDS} s"
        except Exception as error:
            result = f"CRASH: {type(error).__name__}: {error}"
    result = textwrap.shorten(result, 300)
    print(f"{model_type}: {result}", flush=True)
    return result


def sweep(types: list[str], judge: Callable[[str], str], first: str, jobs: int) -> Outcomes:
    """The type `first` is judged in this process, which imports everything once for all the forks."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["AUTODEPLOY_CACHE"] = cache
        judge(first)
        gc.freeze()
        with ThreadPoolExecutor(jobs) as workers:
            return dict(zip(types, workers.map(lambda name: isolated(name, judge), types), strict=True))


def names(types: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(types))


def table(*rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def page(results: dict[str, Outcomes]) -> str:
    """The newest transformers in full, and where the others differ."""
    newest, *older = versions = sorted(results, reverse=True)
    counts = [Counter(result.partition(":")[0] for result in results[version].values()) for version in versions]
    kinds = dict.fromkeys(["matches", "refused", "untested", "WRONG", *(kind for each in counts for kind in each)])
    totals = [[kind.capitalize(), *(str(each[kind]) for each in counts)] for kind in kinds]
    matching = [name for name, result in results[newest].items() if result == "matches"]
    by_cause = defaultdict(list)
    for name, result in results[newest].items():
        if result.startswith("refused"):
            by_cause[next(cause for pattern, cause in CAUSES.items() if re.search(pattern, result))].append(name)
    untested = [name for name, result in results[newest].items() if result.startswith("untested")]
    parts = [
        table(["Types", *(f"transformers {version}" for version in versions)], *totals),
        f"### Types that match on transformers {newest}\n",
        textwrap.fill(names(matching) + ".", 120, break_on_hyphens=False) + "\n",
    ]
    for version in older:
        lost = [name for name in matching if results[version].get(name, "").startswith("refused")]
        if lost:
            parts.append(
                textwrap.fill(f"Of these, transformers {version} gives a refusal for {names(lost)}.", 120) + "\n"
            )
    refusals = [[cause, names(by_cause[cause])] for cause in CAUSES.values() if by_cause[cause]]
    parts += ["### Types that are refused\n", table(["Cause", "Types"], *refusals)]
    if untested:
        parts.append(textwrap.fill(f"The sweep has no working tiny model of {names(untested)}.", 120) + "\n")
    return "\n" + "\n".join(parts)


def record(found: Outcomes, version: str) -> list[str]:
    """Returns the types that matched before and do not now."""
    results = json.loads(RESULTS.read_text())
    before = results.get(version, {})
    results[version] = dict(sorted((before | found).items()))
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + page(results))
    return [name for name, result in found.items() if before.get(name) == "matches" != result]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    every_type = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
    chosen = [name for name in arguments.types if name in every_type] if arguments.types else every_type
    if unknown := set(arguments.types) - set(every_type):
        print(f"This transformers does not have {', '.join(sorted(unknown))}.")

    found = sweep(chosen, outcome, "llama", arguments.jobs)
    lost = record(found, transformers.__version__.rpartition(".")[0])
    if lost:
        print(f"These matched before: {', '.join(lost)}.")
    return bool(lost) or any(result.startswith(("WRONG", "CRASH")) for result in found.values())


if __name__ == "__main__":
    sys.exit(main())
