"""Compile every kernel for every generation of card, and check that it fits the card. This needs no GPU.

    python -m scripts.compile_kernels [--nvrtc FOLDER ...] [--cards A100 ...] [--kernels NAME ...] [--most N]

The kernels are those that start-up would compile for the deployments below. It exits 1 if one does not compile, needs
more shared memory or registers than a card has, or is reached by no deployment. See docs/gpus.md.
"""

import argparse
import json
import logging
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import CONFIG_MAPPING

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import Kernel, planning_for
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.custom_ops.launch.nvrtc import SOURCES, Compilation, Release
from autodeploy.custom_ops.sample import sample
from autodeploy.custom_ops.speculation.continue_suffix import continue_suffix
from autodeploy.custom_ops.speculation.judge_drafts import judge_drafts
from autodeploy.custom_ops.speculation.rectangle import rectangle
from autodeploy.custom_ops.vision.rotate_patches import rotate_patches
from autodeploy.runtime.batch import decode_shape, mixed_shape
from autodeploy.runtime.precompile import precompile
from tests.custom_ops import test_sample

Json = dict[str, Any]

GENERATIONS = "A100", "A10", "L4", "H100", "B200", "RTX5090"  # sm_80, 86, 89, 90, 100 and 120
WORKER = Path(__file__).with_name("nvrtc_worker.py")
REGISTERS = 65536  # of an SM
SHAPES = [*(decode_shape(2**power) for power in range(9)), *(mixed_shape(2**power, 256) for power in range(1, 14))]


class Deployment(NamedTuple):
    """A model type at transformers' default sizes, which are those of a published model, but for `config`."""

    model_type: str
    config: Json
    settings: Json


class Launch(NamedTuple):
    threads: int
    shared: int


LLAMA = {"num_hidden_layers": 1, "num_key_value_heads": 8, "intermediate_size": 14336}
ONE_LAYER = {"num_hidden_layers": 1}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
FP8 = {"quantization": "fp8", "kv_cache_config": {"dtype": "fp8"}}
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
INT4 = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
DEPLOYMENTS = [
    Deployment("llama", LLAMA, {}),
    Deployment("llama", LLAMA | {"num_key_value_heads": 4}, FP8 | {"dtype": "float16"}),
    Deployment("llama", LLAMA | INT4, {"dtype": "float16"}),
    Deployment("gemma4_text", SLIDING, {}),
    Deployment("gpt_oss", SLIDING | MXFP4, {}),
    Deployment("qwen3_moe", ONE_LAYER | FP8_BLOCKS, {}),
    Deployment("qwen3_next", HYBRID, {}),
    Deployment("deepseek_v3", ONE_LAYER | {"first_k_dense_replace": 0}, {}),
    Deployment("nemotron_h", {}, {}),
    Deployment("kimi_linear", HYBRID | {"mlp_layer_types": ["dense", "sparse"]}, {}),
    Deployment("bert", ONE_LAYER | {"architectures": ["BertModel"]}, {}),
    Deployment("llama", LLAMA, {"enable_lora": True}),
    Deployment("deepseek_v32", ONE_LAYER, {}),
    Deployment("minimax_m3_vl_text", ONE_LAYER | {"layer_types": ["indexed_attention"]}, {}),
    Deployment("deepseek_v4", ONE_LAYER | {"layer_types": ["compressed_sparse_attention"]}, {}),
    Deployment("inkling_text", ONE_LAYER, {}),
]


@contextmanager
def recording() -> Iterator[dict[Kernel, Launch]]:
    """The largest launch of each variant. Nothing is compiled or run."""
    launches: dict[Kernel, Launch] = {}

    def record(kernel: Kernel, grid: object = None, threads: int = 0, *args: object, shared: int = 0) -> None:
        earlier = launches.get(kernel, Launch(0, 0))
        launches[kernel] = Launch(max(earlier.threads, threads), max(earlier.shared, shared))

    with patch.object(Kernel, "launch", record), patch.object(Kernel, "start_compiling", record):
        yield launches


def outside_the_model() -> None:
    """Take the CUDA paths of the ops that the runner and the vision tower call themselves."""
    cuda_paths[sample](*test_sample.arguments(4, 50257, torch.bfloat16, "meta"))
    integers = torch.empty((4, 4), dtype=torch.int32, device="meta")
    row = integers[0]
    cuda_paths[continue_suffix](integers, row, row, 3)
    cuda_paths[judge_drafts](row, row, integers, row, row, integers, row, 0, 9, -1, 0.5)
    cuda_paths[rectangle](row, row, row, 1, 2, 9)
    heads = torch.empty((64, 16, 72), dtype=torch.bfloat16, device="meta")
    cuda_paths[rotate_patches](heads, heads, heads[:, 0], heads[:, 0])


def launches_on(card: str, folders: list[Path]) -> dict[Kernel, Launch]:
    with recording() as launches, planning_for(CARDS[card].gpu):
        for deployment, folder in zip(DEPLOYMENTS, folders, strict=True):
            settings = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True, **deployment.settings}
            config = load_config(str(folder), None, settings)
            precompile(plan(str(folder), config, memory=1 << 40, card=CARDS[card]).program.graph, SHAPES)
        outside_the_model()
    return launches


class Compiler:
    """The NVRTC under a folder, such as one that pip has installed its wheel into."""

    def __init__(self, folder: Path) -> None:
        libraries = list(folder.rglob("libnvrtc.so.*"))
        if not libraries:
            sys.exit(f"There is no libnvrtc under {folder}.")
        self._command = [sys.executable, "-S", str(WORKER), str(libraries[0])]
        version, capabilities = json.loads(subprocess.check_output(self._command, input=b""))
        self.release = Release(tuple(version), capabilities)

    def fault(self, card: str, kernel: Kernel, launch: Launch) -> str | None:
        gpu = CARDS[card].gpu
        target = self.release.target(gpu.arch)
        compilation = Compilation.of(f"{kernel.name}.cu", target, dict(kernel.defines), kernel.source)
        compilation.options.append("--ptxas-options=-v")
        done = subprocess.run(self._command, input=json.dumps(compilation._asdict()), capture_output=True, text=True)
        if done.returncode < 0:
            return f"NVRTC crashes with signal {-done.returncode}"
        if done.returncode:
            return (done.stdout + done.stderr).strip()
        shared = launch.shared + _reported(r"(\d+) bytes smem", done.stdout)
        registers = launch.threads * _reported(r"Used (\d+) registers", done.stdout)
        if shared > gpu.shared_memory:
            return f"it needs {shared} bytes of shared memory, and the card has {gpu.shared_memory}"
        return f"a block needs {registers} registers" if registers > REGISTERS else None


def _reported(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)), default=0)


def chosen(launches: dict[Kernel, Launch], names: list[str] | None, most: int | None) -> list[Kernel]:
    """Of each kernel, the variants with the most shared memory come first."""
    by_name = defaultdict(list)
    for kernel in sorted(launches, key=lambda kernel: -launches[kernel].shared):
        if not names or kernel.name in names:
            by_name[kernel.name].append(kernel)
    return [kernel for variants in by_name.values() for kernel in variants[:most]]


def check(card: str, launches: dict[Kernel, Launch], kernels: list[Kernel], compiler: Compiler, jobs: int) -> int:
    """Print each fault, and return their number."""
    with ThreadPoolExecutor(jobs) as pool:
        faults = list(pool.map(lambda kernel: compiler.fault(card, kernel, launches[kernel]), kernels))
    for kernel, fault in zip(kernels, faults, strict=True):
        if fault:
            print(f"  {kernel.name} {dict(kernel.defines)}: {fault}")
    count = sum(map(bool, faults))
    target = compiler.release.target(CARDS[card].gpu.arch)
    print(f"{card} ({target}), NVRTC {compiler.release}: {count} faults in {len(kernels)} variants", flush=True)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installed = Path(sysconfig.get_path("purelib")) / "nvidia"
    parser.add_argument("--nvrtc", nargs="+", type=Path, default=[installed], help="folders that hold an NVRTC")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=GENERATIONS)
    parser.add_argument("--kernels", nargs="+", help="compile only these")
    parser.add_argument("--most", type=int, help="compile only so many variants of each kernel")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    compilers = [Compiler(folder) for folder in args.nvrtc]
    reached = set()
    faults = 0
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(number)) for number in range(len(DEPLOYMENTS))]
        for deployment, folder in zip(DEPLOYMENTS, folders, strict=True):
            CONFIG_MAPPING[deployment.model_type](**deployment.config).save_pretrained(folder)
        for card in args.cards:
            launches = launches_on(card, folders)
            reached |= {kernel.name for kernel in launches}
            kernels = chosen(launches, args.kernels, args.most)
            faults += sum(check(card, launches, kernels, compiler, args.jobs) for compiler in compilers)
    missed = sorted({path.stem for path in SOURCES.rglob("*.cu")} - reached)
    if missed and set(GENERATIONS) <= set(args.cards):
        sys.exit(f"No deployment launches {', '.join(missed)}. Add one that does.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
