"""To follow run_peer, which fills the compile cache: the start again, and what sampling costs.

python -m benchmarks.second_start MODEL_FOLDER
"""

import json
import sys
import time

from benchmarks.run_peer import MAX_SEQ_LEN, load_format


def main(folder: str) -> None:
    started = time.perf_counter()
    from autodeploy import LLM  # the imports are part of the start
    from benchmarks.guarantees import decode_rate, seconds

    llm = LLM(folder, load_format=load_format(folder), skip_tokenizer_init=True, max_seq_len=MAX_SEQ_LEN)
    seconds(llm, [[11, 12, 13]], 2)
    figures = {"start_s": time.perf_counter() - started}
    for batch in 1, 64, 256:  # with short contexts, where the sampler's share of a step is largest
        greedy = decode_rate(llm, batch, 16)
        figures[f"sampled_over_greedy_{batch}"] = decode_rate(llm, batch, 16, temperature=0.8, top_p=0.95) / greedy
    print(json.dumps({name: round(figure, 3) for name, figure in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
