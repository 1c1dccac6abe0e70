from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.text.detokenizer import Detokenizer, _Decoder

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
EVERY_KIND = pytest.mark.parametrize("kind", [GPT2, SMOLLM2, "sentencepiece", "python"])
texts = st.text(st.sampled_from("ab  .,\né中한😀"), max_size=20)


@cache
def load(kind):
    if kind == "python":
        return ByT5Tokenizer()
    if kind != "sentencepiece":
        return AutoTokenizer.from_pretrained(kind)
    # Like Llama 2's: the text's first space is dropped, and a rare character is spelt in bytes.
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "\ufffd"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def at_once(tokenizer, prompt, tokens, skip=True):
    before, whole = (tokenizer.decode(ids, skip_special_tokens=skip) for ids in (prompt, prompt + tokens))
    assert whole.startswith(before)
    return whole[len(before) :]


def stream(tokenizer, prompt, tokens, **fields):
    """The text after each token and then after finish(), and the stop string."""
    detokenizer, seen, stop = Detokenizer(tokenizer, prompt, SamplingParams(**fields)), [], None
    for token in tokens:
        stop = detokenizer.push(token)
        seen.append(detokenizer.text)
        if stop:
            break
    detokenizer.finish()
    seen.append(detokenizer.text)
    assert all(later.startswith(earlier) for earlier, later in pairwise(seen))
    return seen, stop


@pytest.mark.parametrize(
    ("fields", "count", "seen", "stop"),
    [
        ({"stop": "F, G"}, 8, [" E", " E,", " E, ", " E, ", " E, ", " E, "], "F, G"),
        ({"stop": "F, X"}, 4, [" E", " E,", " E, ", " E, ", " E, F,"], None),
        ({"stop": ["E, F", ", "]}, 8, [" ", " ", " E", " E"], ", "),
        ({"stop": ",", "min_tokens": 2}, 8, [" E", " E,", " E, F", " E, F", " E, F"], ","),
        ({"stop": [",", "E, X"], "min_tokens": 2}, 3, [" ", " ", " E, F", " E, F"], None),
    ],
)
def test_stop_strings(fields, count, seen, stop):
    tokenizer = load(GPT2)
    prompt, tokens = encode(tokenizer, "A, B, C, D,"), encode(tokenizer, " E, F, G, H,")
    assert stream(tokenizer, prompt, tokens[:count], **fields) == (seen, stop)


def test_emoji_appear_whole():
    tokens = encode(load(GPT2), "😀" * 4)
    seen, _ = stream(load(GPT2), tokens, tokens)
    assert seen == ["😀" * count for count in (0, 1, 1, 2, 2, 3, 3, 4, 4)]


def test_a_character_that_was_cut_off_shows_only_at_the_end():
    seen, _ = stream(load(GPT2), [0], encode(load(GPT2), "a😀")[:-1])
    assert seen == ["a", "a", "a\ufffd"]


def test_a_broken_byte_does_not_take_back_the_character_before_it():
    tokenizer = load("sentencepiece")
    tokens = [1 + byte for byte in "é".encode() + b"\xf0"] + encode(tokenizer, "a")
    assert stream(tokenizer, encode(tokenizer, "a"), tokens)[0][-1] == "é\ufffd a"


def test_characters_in_bytes_survive_a_run_of_real_replacement_characters():
    tokenizer, text = load("sentencepiece"), "\ufffd" * 4 + "é😀é"
    assert stream(tokenizer, [], encode(tokenizer, text))[0][-1] == text


@EVERY_KIND
@given(prompt=texts, parts=st.lists(texts | st.none(), max_size=4), skip=st.booleans())
def test_streaming_equals_decoding_at_once(kind, prompt, parts, skip):
    tokenizer = load(kind)
    prompt, *parts = (
        [tokenizer.eos_token_id] if part is None else encode(tokenizer, part) for part in [prompt, *parts]
    )
    tokens = [token for part in parts for token in part]
    seen, _ = stream(tokenizer, prompt, tokens, skip_special_tokens=skip)
    assert seen[-1] == at_once(tokenizer, prompt, tokens, skip)
    assert seen[-1] == ["", *seen][-2]  # nothing was late


@given(data=st.data(), prompt=st.sampled_from(["a", "😀", "\ufffd"]))
def test_any_bytes_decode_as_they_do_at_once(data, prompt):
    tokenizer = load(GPT2)
    awkward = st.integers(94, 187) | st.sampled_from([*encode(tokenizer, " 😀 中文한 \ufffd\ufffd"), 50256, 50300])
    tokens, prompt = data.draw(st.lists(awkward, min_size=40, max_size=80)), encode(tokenizer, prompt)
    assert stream(tokenizer, prompt, tokens)[0][-1] == at_once(tokenizer, prompt, tokens)


@EVERY_KIND
@given(text=st.text("ab 😀", max_size=20), stops=st.lists(st.text("ab 😀", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string(kind, text, stops):
    tokenizer = load(kind)
    prompt, tokens = encode(tokenizer, "b"), encode(tokenizer, text)
    whole = at_once(tokenizer, prompt, tokens)
    endings = (
        (whole[:end].removesuffix(stop), stop)
        for end in range(len(whole) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if whole[:end].endswith(stop)
    )
    seen, stop = stream(tokenizer, prompt, tokens, stop=stops)
    assert (seen[-1], stop) == next(endings, (whole, None))


@EVERY_KIND
def test_tokens_without_text_change_nothing_even_inside_a_character(kind):
    tokenizer = load(kind)
    prompt, tokens = encode(tokenizer, "b"), encode(tokenizer, " a😀 a")
    silent = [tokenizer.eos_token_id, len(tokenizer) + 5]
    padded = [each for token in tokens for each in [*silent * 20, token]]
    assert stream(tokenizer, prompt + silent, padded)[0][-1] == at_once(tokenizer, prompt, tokens)


@EVERY_KIND
def test_work_for_each_token_is_bounded(kind, monkeypatch):
    tokenizer, lengths, decode = load(kind), [], _Decoder._decode
    monkeypatch.setattr(_Decoder, "_decode", lambda self, ids: lengths.append(len(ids)) or decode(self, ids))
    stray_byte = encode(tokenizer, "😀")[-1]
    stream(tokenizer, [stray_byte] * 500, [stray_byte] * 500 + [tokenizer.eos_token_id] * 500)
    assert max(lengths) <= 32


@pytest.mark.parametrize(
    ("stop", "text"), [("<|im_start|>", "a b"), ("b<|im_start|> c", "a "), ("start", "a b c d"), (" d", "a b c")]
)
def test_a_stop_string_may_name_a_special_token_that_the_text_skips(stop, text):
    tokenizer = load(SMOLLM2)
    seen, found = stream(tokenizer, [], encode(tokenizer, "a b<|im_start|> c d"), stop=stop)
    assert (seen[-1], found) == (text, None if stop == "start" else stop)


@given(stop=st.sampled_from([[], ["b!"], ["<|im_start|>!"]]), skip=st.booleans())
def test_markers_keep_their_place_among_the_pieces(stop, skip):
    tokenizer = load(SMOLLM2)
    params = SamplingParams(stop=stop, skip_special_tokens=skip)
    detokenizer = Detokenizer(tokenizer, [], params, {1: "<|im_start|>"})
    tokens = encode(tokenizer, "a b<|im_start|> c")
    for token in tokens:
        detokenizer.push(token)
    detokenizer.finish()
    assert "".join(detokenizer.pieces) == "a b\ud800<|im_start|>\ud801 c"
    assert len(detokenizer.pieces) == len(tokens) + 1
    assert detokenizer.text == tokenizer.decode(tokens, skip_special_tokens=skip)
