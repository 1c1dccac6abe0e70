"""SmolLM2's first layers and commonest tokens: trained weights in 30 MB.

For a GPU machine with no network, run `python -m tests.smollm2_cut FOLDER` elsewhere, copy the folder over and
name it in AUTODEPLOY_TEST_SMOLLM2_CUT.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_cut(folder):
    model = AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=3)
    model.resize_token_embeddings(4096)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    save_cut(sys.argv[1])
