"""Write a model's checkpoint with packed weights: integers of 4 or 8 bits, or FP4.

python benchmarks/write_packed.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-int4 --scheme W4A16_ASYM --group-size 64
"""

import argparse
from pathlib import Path

from compressed_checkpoint import convert, preset


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a model's checkpoint with packed weights.")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scheme", default="W4A16", help="a preset of compressed-tensors, such as W8A16 or NVFP4A16")
    parser.add_argument("--group-size", type=int, help="in place of the preset's; it must divide each layer's inputs")
    arguments = parser.parse_args()
    changes = {"group_size": arguments.group_size} if arguments.group_size else {}
    convert(arguments.model, arguments.folder, preset(arguments.scheme, **changes))


if __name__ == "__main__":
    main()
