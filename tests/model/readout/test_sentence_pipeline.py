"""Folders in the forms that sentence-transformers has saved, against that library."""

import json
import shutil

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from transformers import AutoModel, BertTokenizer

from autodeploy import LLM, UnsupportedModelError
from autodeploy.model.files import ModelFiles
from autodeploy.model.readout.sentence_pipeline import sentence_readout
from autodeploy.tools.check import check
from tests.helpers import save_model
from tests.tiny import tiny_config

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "Red", "green", "blue"]
TEXTS = ["Red green", "blue Red green green red blue"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    config = tiny_config("bert", is_decoder=False, num_hidden_layers=1, initializer_range=0.2)
    save_model(folder, config, auto_class=AutoModel)
    BertTokenizer({word: index for index, word in enumerate(WORDS)}, do_lower_case=False).save_pretrained(folder)
    SentenceTransformer(modules=[Transformer(str(folder)), Pooling(64)], device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.fixture
def folder(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    (folder / "sentence_bert_config.json").unlink()
    return folder


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 5, "do_lower_case": True}),
        (
            "sentence_bert_config.json",
            {
                "max_seq_length": 20,
                "tokenizer_args": {"do_lower_case": True, "model_max_length": 5, "truncation_side": "left"},
                "config_args": {"layer_norm_eps": 0.5},
            },
        ),
    ],
)
def test_saved_settings_are_followed(folder, file, settings):
    (folder / file).write_text(json.dumps(settings))
    ours = torch.stack([each.data for each in LLM(folder, device="cpu").encode(TEXTS, truncate_prompt_tokens=-1)])
    theirs = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_reranker_made_of_pooling_and_dense_modules(base, tmp_path):
    modules = [Transformer(str(base)), Pooling(64, "cls"), Dense(64, 8), Dense(8, 1, module_output_name="scores")]
    reranker = CrossEncoder(modules=modules, device="cpu")
    reranker.save(str(tmp_path), create_model_card=False)
    expected = reranker.predict([("green", text) for text in TEXTS])
    llm = LLM(tmp_path, device="cpu")
    assert llm.score("green", TEXTS) == pytest.approx(expected.tolist(), abs=1e-5)
    report = check(llm, 20)
    assert 0 < report.error <= report.allowed


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_args": {"is_decoder": True}}, "is_decoder"),
        ({"unheard_of": 1}, "unheard_of"),
        ({"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}}, "pooler_output"),
    ],
)
def test_a_setting_that_we_do_not_follow_is_refused(folder, settings, cause):
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    with pytest.raises(UnsupportedModelError, match=cause):
        sentence_readout(ModelFiles("model", folder, None), torch.device("cpu"))


def test_somebody_elses_module_is_not_taken_for_the_librarys(folder):
    modules = json.loads((folder / "modules.json").read_text())
    modules[1]["type"] = "custom.Pooling"
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(UnsupportedModelError, match=r"custom\.Pooling"):
        sentence_readout(ModelFiles("model", folder, None), torch.device("cpu"))
