"""Write a model's FP8 checkpoint.

python benchmarks/write_fp8.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8 --scheme FP8_BLOCK
"""

import argparse
from pathlib import Path

from compressed_checkpoint import convert, preset


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a model's FP8 checkpoint.")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--scheme",
        choices=["FP8", "FP8_DYNAMIC", "FP8_BLOCK"],
        default="FP8_DYNAMIC",
        help="a scale for each tensor, each channel or each block",
    )
    arguments = parser.parse_args()
    convert(arguments.model, arguments.folder, preset(arguments.scheme))


if __name__ == "__main__":
    main()
