from types import SimpleNamespace

import pytest

from autodeploy import LLM
from tests.tiny_vision import pixtral_without_torchvision, save_image_text


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives a tiny image-text model and its deployment, whose steps are short and whose cache is tight."""
    made = {}

    def deployed(case):
        if case not in made:
            folder = tmp_path_factory.mktemp("images")
            step, length = (72, 224) if case.startswith("gemma4") else (11, 128)
            cache = {"tokens_per_block": 4, "max_tokens": length, "block_reuse_config": {"snapshot_interval": 8}}
            with pixtral_without_torchvision():
                model, processor, marker = save_image_text(folder, case)
                llm = LLM(folder, device="cpu", max_seq_len=length, max_num_tokens=step, kv_cache_config=cache)
            made[case] = SimpleNamespace(folder=folder, model=model, processor=processor, marker=marker, llm=llm)
        return made[case]

    return deployed
