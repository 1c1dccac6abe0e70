"""Our truncation against that of transformers' tokenizers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from autodeploy.engine.encoding.facts import EncoderFacts
from autodeploy.engine.encoding.texts import Options, Texts
from autodeploy.errors import ContextLengthError

MAX_LEN = 24
FACTS = EncoderFacts("classify", MAX_LEN, 60_000, "", False, 8, 1, (), (), 8, 64, False)
WORDS = st.lists(st.sampled_from(["a", "cat", "unbelievably", "[SEP]", "</s>", "é"]), min_size=1, max_size=25)
TEXTS = WORDS.map(" ".join)
SIDES = st.sampled_from(["left", "right"])


@pytest.fixture(scope="module", params=["sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"])
def tokenizer(request):
    return AutoTokenizer.from_pretrained(request.param)


def reference(tokenizer, side, limit, *texts):
    tokenizer.truncation_side = side
    return tokenizer(*texts, truncation="longest_first", max_length=limit)


@given(query=TEXTS, document=TEXTS, side=SIDES, limit=st.integers(5, MAX_LEN))
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(tokenizer, query, document, side, limit):
    texts = Texts(tokenizer, FACTS)
    options = Options(limit, side)
    [single] = texts.for_encoding([query], options)
    [from_ids] = texts.for_encoding([tokenizer.encode(query)], options)
    assert single.ids == from_ids.ids == reference(tokenizer, side, limit, query)["input_ids"]
    [pair] = texts.for_scoring([query], [document], options)
    expected = reference(tokenizer, side, limit, query, document)
    assert pair == (expected["input_ids"], expected.get("token_type_ids"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_or_refused_after_reading_little_of_it(tokenizer, side):
    text = " ".join(map(str, range(20_000)))
    texts = Texts(tokenizer, FACTS)
    [cut] = texts.for_encoding([text], Options(-1, side))
    assert cut.ids == reference(tokenizer, side, MAX_LEN, text)["input_ids"]
    with pytest.raises(ContextLengthError, match="at least") as refusal:
        texts.for_encoding([text * 100], Options())
    assert refusal.value.tokens < 20_000


def test_a_document_may_have_a_limit_of_its_own(tokenizer):
    [pair] = Texts(tokenizer, FACTS).for_scoring(["a b c"], ["d" + " e" * 50], Options(None, "right", None, 2))
    assert pair.ids == tokenizer.encode("a b c", "d e")
