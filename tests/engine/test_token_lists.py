"""allowed_token_ids, bad_words and logprob_token_ids."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autodeploy import RequestError
from autodeploy.text.grammar import masks
from autodeploy.text.token_filter import TokenFilter
from tests.helpers import all_logprobs, deploy, greedy, random_tokens, save_tiny

PROMPT = random_tokens(9)
NAMED = [7, 200, 31]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_bytes = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, merges=[]))
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_bytes.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_bytes, eos_token="<|end|>")
    tokenizer.save_pretrained(folder)
    return folder, save_tiny(
        folder, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, num_hidden_layers=1
    )


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(request, checkpoint):
    settings = {"kv_cache_config": {"max_tokens": 1024}, "speculative_config": {"method": "ngram"}}
    with deploy(checkpoint[0], skip_tokenizer_init=False, device=request.param, max_batch_size=4, **settings) as llm:
        yield llm


def generate(llm, *params, prompt=PROMPT):
    return llm.generate([prompt] * len(params), list(params), use_tqdm=False)


def test_the_likeliest_allowed_token_is_taken_beside_a_grammar_and_a_free_request(llm, checkpoint):
    choice = greedy(structured_outputs={"choice": ["yes"]})
    held, chosen, free = generate(llm, greedy(allowed_token_ids=NAMED), choice, greedy())
    expected = all_logprobs(checkpoint[1], held)[-8:, NAMED].argmax(-1)
    assert held.outputs[0].token_ids == [NAMED[index] for index in expected]
    assert chosen.outputs[0].text == "yes"
    assert free.outputs[0].token_ids == all_logprobs(checkpoint[1], free)[-8:].argmax(-1).tolist()


def test_a_bad_word_is_banned_as_transformers_bans_it(llm, checkpoint):
    tokenizer = llm.get_tokenizer()
    letters = tokenizer.encode("ab", add_special_tokens=False)
    [free] = generate(llm, greedy(12, allowed_token_ids=letters))
    word = free.outputs[0].text[2:5]
    [held] = generate(llm, greedy(12, allowed_token_ids=letters, bad_words=[word]))
    expected = checkpoint[1].generate(
        torch.tensor([PROMPT]),
        max_new_tokens=12,
        bad_words_ids=[tokenizer.encode(word, add_special_tokens=False)],
        prefix_allowed_tokens_fn=lambda *_: letters,
    )
    assert held.outputs[0].token_ids == expected[0, len(PROMPT) :].tolist()
    assert word not in held.outputs[0].text


def test_named_tokens_have_transformers_log_probabilities_and_ranks(llm, checkpoint):
    repeating = greedy(12, logprob_token_ids=NAMED, logprobs=5, logit_bias={7: 100})  # Its drafts are accepted.
    drafts = llm.stats()["accepted_tokens"]
    other, *results = generate(llm, greedy(logprobs=2), greedy(logprob_token_ids=NAMED), repeating)
    assert llm.stats()["accepted_tokens"] > drafts
    assert {len(row) for row in other.outputs[0].logprobs} == {2}
    for result in results:
        output = result.outputs[0]
        expected = all_logprobs(checkpoint[1], result)[len(PROMPT) - 1 :]
        for actual, row, theirs in zip(output.token_ids, output.logprobs, expected, strict=True):
            assert row.keys() == {actual, *NAMED}
            for token, score in row.items():
                assert score.logprob == pytest.approx(theirs[token].item(), abs=1e-3)
                assert score.rank == (theirs > theirs[token]).sum() + 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"logprob_token_ids": [10**6]}, "logprob_token_ids"),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "ban all of"),
        ({"bad_words": ["a"], "structured_outputs": {"regex": "a"}}, "Leave one out"),
    ],
)
def test_what_cannot_be_done_is_refused(llm, fields, cause):
    with pytest.raises(RequestError, match=cause):
        generate(llm, greedy(**fields))


TOKENS = st.sampled_from([0, 7, 31, 32, 39])


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=3)), st.none() | st.sets(TOKENS, min_size=1), st.lists(TOKENS))
def test_a_mask_has_the_allowed_tokens_that_complete_no_word(words, allowed, output):
    endings = {}
    for *start, last in words:
        endings.setdefault(tuple(start), []).append(last)
    matcher = TokenFilter(40, allowed, endings)
    for token in output:
        matcher.advance(token)
    bits = np.unpackbits(masks([matcher]).view(np.uint8), bitorder="little")
    banned = {word[-1] for word in words if [*output, word[-1]][-len(word) :] == word}
    expected = set(allowed or range(40)) - banned
    assert set(bits.nonzero()[0]) == expected
    assert (matcher.error is None) == bool(expected)
