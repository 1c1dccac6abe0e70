"""Deploy a tiny random model of every causal-LM type in transformers, compare it, and rewrite docs/models.md.

    python -m scripts.sweep_models [TYPE ...]

It fills the column of the installed transformers and keeps the others. It exits 1 if any type is silently wrong.
"""

import logging
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from autodeploy import AutoDeployError
from tests.helpers import assert_matches, deploy, random_tokens, reference_logits, save_tiny
from tests.tiny import tiny_config

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARKER = "<!-- Written by scripts/sweep_models.py from here on. -->\n"
SECONDS = 240
PROMPTS = [random_tokens(length, seed=length) for length in (1, 5, 23, 14)]

_forking = threading.Lock()  # filelock refuses two forks at once


def outcome(model_type: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = save_tiny(folder, model_type)
            logits = reference_logits(model, PROMPTS[2])
            if not logits.isfinite().all() or logits.std() < 1e-2:
                return "untested: its tiny model's logits are flat or not finite"
        except Exception:
            model = None  # with no reference, only a refusal settles it
        try:
            if model is None or model.config.model_type != model_type:  # some save only their text model's config
                tiny_config(model_type, initializer_range=0.2).save_pretrained(folder)
        except Exception as error:
            return f"untested: it has no tiny config ({type(error).__name__})"
        try:
            limits = {"max_seq_len": None, "max_num_tokens": 16, "kv_cache_config": {"max_tokens": 256}}
            llm = deploy(folder, load_format="dummy" if model is None else "auto", **limits)
        except AutoDeployError as error:
            cause = re.sub(r".*cannot be deployed: |\. Run it with transformers.*", "", str(error))
            return f"refused: {cause.replace(folder, 'the model')}"
        if model is None:
            return "untested: transformers cannot run it at a tiny size"
        room = llm.max_seq_len - 4  # llama4 is limited to its attention chunk
        try:
            assert_matches(llm, model, [prompt[:room] for prompt in PROMPTS], new_tokens=4)
        except AssertionError:
            return "WRONG"
        return "matches"


def isolated(model_type: str) -> str:
    """In a process of its own, since one type can exhaust time or memory."""
    with _forking:
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool:
        try:
            result = pool.apply_async(outcome, [model_type]).get(SECONDS)
        except multiprocessing.TimeoutError:
            result = f"untested: no result in {SECONDS} s"
        except Exception as error:
            result = f"CRASH: {type(error).__name__}: {error}"
    result = " ".join(result.replace("|", "/").split())[:200]
    print(f"{model_type}: {result}", flush=True)
    return result


def read_table(text: str) -> dict[str, dict[str, str]]:
    """By transformers version, then by type."""
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    header = next((index for index, row in enumerate(rows) if row[0] == "Type"), None)
    if header is None:
        return {}
    types = rows[header + 2 :]
    return {v: {row[0]: row[i] for row in types if row[i]} for i, v in enumerate(rows[header][1:], 1)}


def write_table(results: dict[str, dict[str, str]]) -> str:
    versions = sorted(results, reverse=True)
    counts = {version: Counter(cell.partition(":")[0] for cell in results[version].values()) for version in versions}
    kinds = dict.fromkeys(["matches", "refused", "untested", "WRONG", *(k for each in counts.values() for k in each)])
    types = sorted({name for column in results.values() for name in column})
    rule = ["---"] * (1 + len(versions))
    totals = [["Outcome", *versions], rule, *([kind, *(str(counts[v][kind]) for v in versions)] for kind in kinds)]
    table = [["Type", *versions], rule, *([f"`{t}`", *(results[v].get(t, "") for v in versions)] for t in types)]
    return "".join("\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) for rows in (totals, table))


def main(types: list[str]) -> int:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    outcome("llama")  # imports everything once, for all the forks
    chosen = types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        found = dict(zip(chosen, workers.map(isolated, chosen), strict=True))
    introduction, _, table = PAGE.read_text().partition(MARKER)
    results, version = read_table(table), "transformers " + transformers.__version__.rpartition(".")[0]
    results[version] = (results.get(version, {}) if types else {}) | found
    PAGE.write_text(introduction + MARKER + write_table(results))
    return any(result.startswith(("WRONG", "CRASH")) for result in found.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
