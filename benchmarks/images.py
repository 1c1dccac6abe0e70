"""What images cost: decoding text, and the first token for a picture of a megapixel.

    python -m benchmarks.images MODEL [--max-images N] [--load-format dummy]

Run it with --max-images 0 too, which gives the speed of the model without its tower.
"""

import argparse
import statistics
import time

import numpy as np
from PIL import Image

from autodeploy import LLM, SamplingParams

STEPS = 128


def decode_rate(llm: LLM, batch: int) -> float:
    def seconds(tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        llm.generate([[5 + number] * 16 for number in range(batch)], params, use_tqdm=False)
        return time.perf_counter() - started

    return batch * STEPS / (min(seconds(STEPS + 1) for _ in range(2)) - min(seconds(1) for _ in range(2)))


def first_token(llm: LLM, seed: int) -> tuple[float, float]:
    """The milliseconds for preparing a request with a new picture, and for running it."""
    pixels = np.random.default_rng(seed).integers(0, 256, (1024, 1024, 3), np.uint8)
    parts = [{"type": "image_pil", "image_pil": Image.fromarray(pixels)}, {"type": "text", "text": "What is this?"}]
    started = time.perf_counter()
    request = llm.prepare_chat([{"role": "user", "content": parts}], SamplingParams(max_tokens=1))
    prepared = time.perf_counter()
    for _ in llm.stream([request]):
        pass
    return 1e3 * (prepared - started), 1e3 * (time.perf_counter() - prepared)


def measure(llm: LLM, with_images: bool) -> None:
    print(f"decode 1: {decode_rate(llm, 1):.1f} tok/s, decode 64: {decode_rate(llm, 64):.0f} tok/s")
    if with_images:
        preparing, running = map(statistics.median, zip(*(first_token(llm, seed) for seed in range(5)), strict=True))
        print(f"first token: {preparing + running:.1f} ms, of which {preparing:.1f} outside the engine's loop")
    print("compiles after warm-up:", llm.stats()["compiles_after_warmup"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--max-images", type=int, default=8)
    parser.add_argument("--load-format", default="auto")
    arguments = parser.parse_args()
    images = {"max_images": arguments.max_images}
    deployed = LLM(arguments.model, load_format=arguments.load_format, max_seq_len=4096, multimodal_config=images)
    measure(deployed, with_images=arguments.max_images > 0)
