"""Count the kernels that a layer launches for one token on an H100, in tiny models. This needs no GPU.

    python -m scripts.kernels_per_layer [TYPE ...] [--draw 3] [--seed 0]

Without types it draws them at random from transformers' causal types. It passes over those that are refused, have no
tiny config, or have experts or recurrent layers. Each of torch's ops counts as one kernel.
"""

import argparse
import logging
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from torch.fx import Node
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from autodeploy.compiler.planner import plan
from autodeploy.compiler.verify.changes import operations
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch.dry_run import describe
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.runtime.batch import decode_shape
from autodeploy.runtime.examples import example_arguments
from autodeploy.tools.explanation.nodes import is_free, op_name
from autodeploy.transforms.program import Program
from tests.tiny import tiny_config

H100 = CARDS["H100"]


def compiled(model_type: str) -> Program:
    with tempfile.TemporaryDirectory() as folder:
        tiny_config(model_type).save_pretrained(folder)
        return plan(folder, load_config(folder, None, {"dtype": "bfloat16", "max_seq_len": 64}), card=H100).program


def is_dense(program: Program) -> bool:
    names = {op_name(node) for node in operations(program.graph)}
    return "states" not in program.caches and not any("expert" in name or name == "topk" for name in names)


def kernels(node: Node) -> list[str]:
    if node.target not in cuda_paths:
        return [] if is_free(node) else [op_name(node)]
    args, kwargs = example_arguments(node, decode_shape(1))
    with planning_for(H100.gpu):
        return describe(node.target, *args, **kwargs).kernels or [op_name(node)]


def per_layer(program: Program) -> str:
    """From the first attention to the last, without what runs once a step."""
    nodes = [node for node in operations(program.graph) if op_name(node) != "plan_attention"]
    attentions = [node for node in nodes if op_name(node).endswith("_attention")]
    counts = Counter(name for node in nodes if attentions[0] <= node < attentions[-1] for name in kernels(node))
    layers = len(attentions) - 1
    each = ", ".join(f"{count / layers:.2g} {name}" for name, count in counts.most_common())
    return f"{counts.total() / layers:.1f} ({each})"


def dense_models(seed: int) -> Iterator[tuple[str, Program]]:
    types = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    random.Random(seed).shuffle(types)
    for model_type in types:
        try:
            program = compiled(model_type)
        except Exception as error:
            print(f"({model_type} is passed over: {type(error).__name__})")
            continue
        if is_dense(program):
            yield model_type, program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--draw", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for model_type in ["llama", *options.types]:
        print(f"{model_type}: {per_layer(compiled(model_type))}", flush=True)
    for model_type, program in islice(dense_models(options.seed), 0 if options.types else options.draw):
        print(f"{model_type}: {per_layer(program)}", flush=True)


if __name__ == "__main__":
    main()
