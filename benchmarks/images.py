"""What images cost: decoding text with the tower and without it, and the first token for a picture of a megapixel.

    python -m benchmarks.images MODEL [--load-format dummy]

The first token includes preprocessing. It is timed for transformers too, with its default attention and random weights.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from autodeploy import LLM, SamplingParams

STEPS = 128
PICTURES = 7
SIDE = 1024

Messages = list[dict[str, object]]


def decode_rate(llm: LLM, batch: int, steps: int = STEPS) -> float:
    def seconds(tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        llm.generate([[5 + number] * 16 for number in range(batch)], params, use_tqdm=False)
        return time.perf_counter() - started

    return batch * steps / (min(seconds(steps + 1) for _ in range(2)) - min(seconds(1) for _ in range(2)))


def first_token_ms(answer: Callable[[Messages], object], seed: int = 0) -> float:
    """The median over pictures that are all new, so that no cache helps."""
    generator = np.random.default_rng(seed)
    times = []
    for _ in range(PICTURES):
        picture = Image.fromarray(generator.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
        parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
        started = time.perf_counter()
        answer([{"role": "user", "content": parts}])
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def ours(llm: LLM) -> Callable[[Messages], object]:
    return lambda messages: llm.chat(messages, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)


def theirs(name: str) -> Callable[[Messages], object]:
    processor = AutoProcessor.from_pretrained(name)
    template = processor.chat_template or processor.tokenizer.chat_template
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def answer(messages: Messages) -> int:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, chat_template=template, **options)
        logits = model(**inputs.to(model.device), logits_to_keep=1).logits
        return int(logits[0, -1].argmax())

    return answer


def measure(name: str, load_format: str, max_images: int) -> None:
    with LLM(name, load_format=load_format, max_seq_len=4096, multimodal_config={"max_images": max_images}) as llm:
        print(f"max_images: {max_images}")
        for batch in (1, 64):
            print(f"  decode {batch}: {decode_rate(llm, batch):.1f} tok/s")
        if max_images:
            print(f"  first token: {first_token_ms(ours(llm)):.1f} ms")
        print(f"  compiles after warm-up: {llm.stats()['compiles_after_warmup']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--load-format", default="auto")
    arguments = parser.parse_args()
    for max_images in (8, 0):
        measure(arguments.model, arguments.load_format, max_images)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"transformers\n  first token: {first_token_ms(theirs(arguments.model)):.1f} ms")


if __name__ == "__main__":
    main()
