"""Cut real models to one layer of each kind, at full width, and show how each would run.

    python -m scripts.check_families CONFIGS [NAME ...] [--gpu H100] [--world-size 8]
    python -m scripts.check_families CONFIGS [NAME ...] --check [--experts 16] [--vocabulary 8192]

CONFIGS has a folder with a config.json for each model. Without --check this only plans, which needs no GPU. With it,
each model also starts on this machine's GPU with random weights and is compared with transformers, as `autodeploy
check` does. --experts and --vocabulary make room for the float32 reference. Sparse attention gets a small budget, so
that it selects within the prompts. The status is 1 if any model differs.
"""

import argparse
import copy
import gc
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from autodeploy import LLM, AutoDeployError
from autodeploy.compiler.planner import Plan, plan
from autodeploy.compiler.verify.changes import operations
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch.gpus import find_card
from autodeploy.tools.check import check
from autodeploy.tools.explanation.nodes import is_free, is_ours, op_name

Section = dict[str, Any]

LONGEST_PROMPT = 300
SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_seq_len": 512,
    "max_batch_size": 4,
    "max_num_tokens": 256,
    "kv_cache_config": {"max_tokens": 4096},
    "cuda_graph_config": {"batch_sizes": [4], "num_tokens": [256]},
}
EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
LAYER_KINDS = "layer_types", "mlp_layer_types", "no_rope_layers"
SMALL_BUDGETS = {"index_topk": 128, "indexer_budget": 128, "index_topk_blocks": 2, "sparse_topk_blocks": 2}
TOWER_DEPTHS = "depth", "n_layers", "num_hidden_layers", "vt_num_hidden_layers"


def spell_out_layer_kinds(config: Section, text: Section) -> None:
    """Where the file leaves it to transformers to work out which layer is of which kind."""
    if config["model_type"] in CONFIG_MAPPING:
        derived = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config)).get_text_config()
        text.update({key: getattr(derived, key) for key in LAYER_KINDS if getattr(derived, key, None)})


def keep_one_layer_of_each_kind(text: Section) -> None:
    count = text.get("num_hidden_layers") or len(text["layers_block_type"])
    # A list, or a string of letters, with an entry for each layer and perhaps for a few that draft tokens.
    by_layer = {
        key: entries
        for key, entries in text.items()
        if (isinstance(entries, list) or (isinstance(entries, str) and "pattern" in key))
        and count <= len(entries) <= count + 3
    }
    dense = text.get("first_k_dense_replace") or 0
    with_ngrams = [number - 1 for number in text.get("ple_layer_ids") or ()]  # The config counts them from 1.
    first_of_kind: dict[str, int] = {}
    for layer in range(count):
        kind = [layer < dense, layer in with_ngrams, *(entries[layer] for entries in by_layer.values())]
        first_of_kind.setdefault(repr(kind), layer)
    kept = list(first_of_kind.values())
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = len(kept)
        kept *= 2  # each kind once with a cache of its own, and once sharing it
    elif len(kept) == 1:
        kept = [0, 1]

    text["num_hidden_layers"] = len(kept)
    for key, entries in by_layer.items():
        chosen = [entries[layer] for layer in kept]
        text[key] = "".join(chosen) if isinstance(entries, str) else chosen
    if dense:
        text["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    if with_ngrams:
        text["ple_layer_ids"] = [new + 1 for new, old in enumerate(kept) if old in with_ngrams]
    if own := {int(layer): settings for layer, settings in (text.get("per_layer_config") or {}).items()}:
        text["per_layer_config"] = {str(new): own[old] for new, old in enumerate(kept) if old in own}


def limit_experts(text: Section, most: int) -> None:
    """Each group keeps at least two, and a token still has more to choose from than it takes."""
    chosen = text.get("num_experts_per_tok") or text.get("top_k_experts") or 1
    groups = text.get("n_group") or 1
    fewest = 2 * max(groups, chosen * groups // (text.get("topk_group") or 1))
    for key in EXPERT_COUNTS:
        if text.get(key):
            text[key] = min(text[key], max(most, fewest))


def limit_vocabulary(section: Section, most: int) -> None:
    for key, entry in section.items():
        if key.startswith(("vocab_size", "ngram_vocab_size")) and entry:
            section[key] = min(entry, most)
        elif re.search("token_(id|index)$", key) and entry:
            section[key] = [each % most for each in entry] if isinstance(entry, list) else entry % most
        elif isinstance(entry, dict):
            limit_vocabulary(entry, most)


def limit_budgets(section: Section) -> None:
    for key, entry in section.items():
        if key in SMALL_BUDGETS and entry:
            section[key] = min(entry, SMALL_BUDGETS[key])
        elif isinstance(entry, dict):
            limit_budgets(entry)


def cut(original: Path, experts: int | None, vocabulary: int | None) -> Section:
    config = json.loads((original / "config.json").read_text())
    text = config.get("text_config") or config
    spell_out_layer_kinds(config, text)
    keep_one_layer_of_each_kind(text)
    if experts:
        limit_experts(text, experts)
    if vocabulary:
        limit_vocabulary(config, vocabulary)
    for tower in filter(None, (config.get("vision_config"), config.get("audio_config"))):
        # Only the reference builds the towers, and no text reaches them.
        tower.update({key: 1 for key in TOWER_DEPTHS if key in tower})
        if tower.get("layer_types"):
            tower["layer_types"] = tower["layer_types"][:1]
    return config


def plan_in_any_format(folder: Path, config: Section, gpu: str, world_size: int) -> tuple[Plan, str]:
    """The plan, and a note if the model's own format was refused and bfloat16 stands in for it."""

    def attempt() -> Plan:
        (folder / "config.json").write_text(json.dumps(config))
        settings = load_config(str(folder), None, SETTINGS | {"world_size": world_size})
        return plan(str(folder), settings, memory=2**40, card=find_card(gpu))

    try:
        return attempt(), ""
    except AutoDeployError:
        sections = config, config.get("text_config") or {}
        if not [section.pop("quantization_config") for section in sections if "quantization_config" in section]:
            raise
    return attempt(), " (without its quantization)"


def describe(result: Plan) -> str:
    launching = [node for node in operations(result.program.graph) if not is_free(node)]
    torch_ops = Counter(op_name(node) for node in launching if not is_ours(node))
    generated = sum(op_name(node) == "generated" for node in launching)
    slow_paths = " ".join(result.slow_paths) or "no slow path"
    return f"{slow_paths}; {len(launching)} ops, {generated} generated, torch's: {dict(torch_ops)}"


def outcome(original: Path, options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = cut(original, options.experts, options.vocabulary)
            if options.check:
                limit_budgets(config)
            result, note = plan_in_any_format(Path(folder), config, options.gpu, options.world_size)
            if not options.check:
                return describe(result) + note
            report = check(LLM(folder, device="cuda", **SETTINGS), LONGEST_PROMPT)
        except AutoDeployError as error:
            return f"refused: {str(error).replace(folder, 'the model')}"
    verdict = "matches" if report.passed else "DIFFERS"
    return f"{verdict} in {report.dtype} ({report.error:.2g}, {report.allowed:.2g} allowed); {describe(result)}{note}"


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gpu", default="H100")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--world-size", type=int, default=1)
    either.add_argument("--check", action="store_true")
    parser.add_argument("--experts", type=int)
    parser.add_argument("--vocabulary", type=int)
    return parser.parse_args(arguments)


def main(options: argparse.Namespace) -> bool:
    logging.disable(logging.WARNING)
    differs = False
    for name in options.names or sorted(path.parent.name for path in options.configs.glob("*/config.json")):
        line = outcome(options.configs / name, options)
        print(f"{name}: {line}", flush=True)
        differs |= line.startswith("DIFFERS")
        gc.collect()
        torch.cuda.empty_cache()
    return differs


if __name__ == "__main__":
    sys.exit(main(parse(sys.argv[1:])))
