"""Embeddings, classifiers and rerankers against transformers and sentence-transformers, in float32."""

import copy
import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from autodeploy import LLM, CheckpointError, RequestError, UnsupportedModelError
from autodeploy.engine.encoding.facts import Wanted
from autodeploy.engine.encoding.texts import Options
from tests.helpers import deploy, greedy, random_tokens, save_model
from tests.tiny import tiny_config

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = [random_tokens(length, seed=length) for length in (1, 40, 7, 33)]
CUT = {"truncate_prompt_tokens": -1}  # which sentence-transformers does unasked
ENCODERS = {
    "bert": {"is_decoder": False},
    "roberta": {"is_decoder": False},
    "xlm-roberta": {"is_decoder": False},
    "distilbert": {"dim": 64, "hidden_dim": 96},
    "modernbert": {},
    "esm": {"is_decoder": False, "vocab_size": 256, "pad_token_id": 1},
}


def save(folder, model_type, auto_class, **overrides):
    config = tiny_config(model_type, initializer_range=0.2, **ENCODERS.get(model_type, {}), **overrides)
    return save_model(folder, config, auto_class=auto_class)


def close(ours, theirs, atol=1e-4):
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


@pytest.fixture(scope="module")
def minilm():
    with LLM(MINILM, device="cpu") as llm:
        yield llm


@pytest.mark.parametrize("model_type", [*ENCODERS, "qwen3"])
def test_every_pooling_of_packed_sequences(tmp_path, model_type):
    model = save(tmp_path, model_type, AutoModel)
    llm = deploy(tmp_path, max_num_tokens=48)
    states = [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in PROMPTS]
    poolings = {None: lambda h: h.mean(0), "cls": lambda h: h[0], "last": lambda h: h[-1], "none": lambda h: h}
    for pooling, pool in poolings.items():
        for result, hidden in zip(llm.encode(PROMPTS, pooling), states, strict=True):
            close(result.data, pool(hidden))
    assert llm.stats()["kv_pools"] == []
    with pytest.raises(RequestError, match="does not generate"):
        llm.generate(PROMPTS)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((name, {}) for name in ENCODERS if name != "esm"),
        ("modernbert", {"classifier_pooling": "mean", "problem_type": "multi_label_classification"}),
        ("llama", {}),
    ],
)
def test_classifiers(tmp_path, model_type, overrides):
    model = save(tmp_path, model_type, AutoModelForSequenceClassification, num_labels=3, **overrides)
    llm = deploy(tmp_path)
    for result, prompt in zip(llm.encode(PROMPTS), PROMPTS, strict=True):
        logits = model(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt))).logits[0]
        close(result.data, logits)
        [activated] = llm._deployment.encoder.encode([prompt], Wanted(activation="probabilities"), Options())
        close(activated.data, logits.sigmoid() if "problem_type" in overrides else logits.softmax(0))


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_language_model_encodes_beside_generating(tiny, model_type):
    folder, model = tiny(model_type)
    llm = deploy(folder)
    before = llm.generate(PROMPTS, greedy(), use_tqdm=False)
    for prompt, logits, mean in zip(PROMPTS, llm.encode(PROMPTS), llm.encode(PROMPTS, "mean", True), strict=True):
        expected = model(torch.tensor([prompt]), output_hidden_states=True)
        close(logits.data, expected.logits[0, -1])
        close(mean.data, torch.nn.functional.normalize(expected.hidden_states[-1][0].mean(0), dim=0))
    assert [r.outputs for r in llm.generate(PROMPTS, greedy(), use_tqdm=False)] == [r.outputs for r in before]


def test_hello_world(minilm):
    [result] = minilm.encode("hello world")
    assert result.data[:3].tolist() == pytest.approx([-0.0345, 0.0310, 0.0067], abs=1e-4)
    assert (result.data.norm().item(), result.data.dtype) == (pytest.approx(1), torch.float32)
    assert minilm.encode("hello world", normalize=False)[0].data.norm() > 2


def test_a_long_text_is_cut_at_the_pipelines_limit_only_if_asked(minilm):
    texts = ["word " * 254, "word " * 300]
    with pytest.raises(RequestError, match=r"Prompt 1: .* 256 tokens. However, you requested 302 .*truncate_prompt"):
        minilm.encode(texts)
    exact, long = minilm.encode(texts, truncate_prompt_tokens=-1)
    assert long.prompt_token_ids == exact.prompt_token_ids
    close(long.data, exact.data)


def test_a_language_model_reads_past_its_tokenizers_limit(minilm, tmp_path):
    tokenizer = copy.deepcopy(minilm._deployment.tokenizer)
    tokenizer.model_max_length = 16
    tokenizer.save_pretrained(tmp_path)
    model = save(tmp_path, "llama", AutoModelForCausalLM, vocab_size=len(tokenizer), max_position_embeddings=64)
    [result] = LLM(tmp_path, device="cpu").encode("word " * 29)
    assert len(result.prompt_token_ids) == 31
    close(result.data, model(torch.tensor([result.prompt_token_ids])).logits[0, -1])


def test_an_embedding_model_scores_by_cosine(minilm):
    same, near, far = minilm.score("a cat", ["a cat", "a kitten", "tax law"])
    assert same == pytest.approx(1, abs=1e-5)
    assert same > near > far
    assert minilm.score("a cat", []) == minilm.encode([]) == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.encode("a", pooling="max"), "pooling must be"),
        (lambda llm: llm.encode("a", normalize="yes"), "normalize must be"),
        (lambda llm: llm.encode([[]]), "empty"),
        (lambda llm: llm.encode([[40000]]), "40000"),
        (lambda llm: llm.encode([[5] * 257]), "length is 256"),
        (lambda llm: llm.score("a", [1]), "list of strings"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "one for each"),
        (lambda llm: llm.score("a", ["b " * 300]), "length is 256"),
    ],
)
def test_bad_requests(minilm, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(minilm)


@pytest.fixture
def minilm_files(minilm, tmp_path):
    return shutil.copytree(minilm._deployment.plan.source.files.folder, tmp_path / "model")


def test_a_model_saved_by_todays_sentence_transformers(minilm, tmp_path, caplog):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    model = SentenceTransformer(MINILM, device="cpu")
    model.save(str(tmp_path / "same"))
    texts = ["hello world", "Word " * 300, ""]
    for ours, theirs in zip(
        LLM(tmp_path / "same", device="cpu").encode(texts, **CUT), minilm.encode(texts, **CUT), strict=True
    ):
        close(ours.data, theirs.data, atol=1e-6)

    pipeline = SentenceTransformer(modules=[model[0], model[1], Dense(384, 16), model[2]], device="cpu")
    pipeline.prompts, pipeline.default_prompt_name = {"query": "query: "}, "query"
    pipeline.truncate_dim = 12
    pipeline.save(str(tmp_path / "dense"))
    ours = torch.stack([result.data for result in LLM(tmp_path / "dense", device="cpu").encode(texts, **CUT)])
    close(ours, pipeline.encode(texts, convert_to_tensor=True))


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Tanh()])
def test_a_reranker_saved_by_todays_sentence_transformers(tmp_path, activation):
    from sentence_transformers import CrossEncoder

    settings = {"activation_fn": activation, "max_length": 24, "prompts": {"q": "find: "}, "default_prompt_name": "q"}
    CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu", **settings).save(str(tmp_path))
    query, documents = "Where is Berlin?", ["Berlin is a city. " * 9, "Berlin has a wall.", "Berlin"]
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([(query, document) for document in documents])
    assert LLM(tmp_path, device="cpu").score(query, documents, **CUT) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 8}}}, "processing_kwargs"),
        (
            "modules.json",
            [{"type": f"sentence_transformers.models.{kind}", "path": ""} for kind in ("Transformer", "SpladePooling")],
            "Splade",
        ),
    ],
)
def test_a_pipeline_that_we_cannot_follow_is_refused(minilm_files, file, contents, cause):
    (minilm_files / file).write_text(json.dumps(contents))
    with pytest.raises(UnsupportedModelError, match=cause):
        LLM(minilm_files, device="cpu")


def test_a_module_without_a_path_is_reported(minilm_files):
    (minilm_files / "modules.json").write_text(json.dumps([{"type": "a.Transformer"}, {"type": "a.Pooling"}]))
    with pytest.raises(CheckpointError, match="lacks its type or path"):
        LLM(minilm_files, device="cpu")
