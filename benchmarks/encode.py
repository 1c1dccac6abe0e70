"""Latency and throughput of `LLM.encode` beside sentence-transformers, on the STS benchmark's sentences.

python -m benchmarks.encode MODEL stsb-en-test.csv {cpu,cuda}
"""

import csv
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

from autodeploy import LLM


def seconds(encode: Callable[[list[str]], object], texts: list[str]) -> float:
    started = time.perf_counter()
    encode(texts)
    return time.perf_counter() - started


def main(model: str, data: str, device: str) -> None:
    first, second, scores = zip(*csv.reader(Path(data).read_text(encoding="utf-8").splitlines()), strict=True)
    texts, dtype = [*first, *second], "float16" if device == "cuda" else "float32"
    ours = LLM(model, device=device, dtype=dtype)
    theirs = SentenceTransformer(model, device=device, model_kwargs={"dtype": dtype})
    engines = {"autodeploy": ours.encode, "sentence-transformers": partial(theirs.encode, show_progress_bar=False)}
    for name, encode in engines.items():
        encode(texts[:300])
        one = statistics.median(seconds(encode, [text]) for text in texts[:200])
        whole = min(seconds(encode, texts) for _ in range(3))
        print(json.dumps({"engine": name, "one_ms": round(1e3 * one, 3), "all_per_s": round(len(texts) / whole)}))
    left, right = torch.stack([result.data for result in ours.encode(texts)]).chunk(2)
    correlation = spearmanr(torch.cosine_similarity(left, right), list(map(float, scores))).statistic
    print(json.dumps({"spearman": round(correlation, 4), "compiles": ours.stats()["compiles_after_warmup"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
