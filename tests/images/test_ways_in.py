"""Pictures in chats, on the command line and over HTTP."""

import base64
import json

import pytest

from autodeploy.cli.batch import prepare
from autodeploy.cli.generate import _record
from autodeploy.errors import RequestError
from autodeploy.server.pictures import picture_bytes
from tests.helpers import greedy
from tests.server.running import refusal, serving
from tests.tiny_vision import data_url, errors, generate, picture, saved

PNG = saved(picture(1))
URL_PART = {"type": "image_url", "image_url": {"url": data_url(PNG)}}
QUESTION = {"type": "text", "text": "What?"}


@pytest.fixture
def tiny(seeing):
    return seeing("gemma3")


def asked(*parts):
    return [{"role": "user", "content": list(parts)}]


def assert_right(tiny, messages, text, images):
    [result] = tiny.llm.chat(messages, greedy(1, logprobs=3, prompt_logprobs=3), use_tqdm=False)
    assert result.prompt == text
    assert errors([result], [(text, images)], tiny.model, tiny.processor).abs().max() < 1e-3
    return result


@pytest.mark.parametrize(
    "part", [URL_PART, {"type": "image_pil", "image_pil": picture(1)}, {"type": "image", "image": picture(1)}]
)
def test_a_chat_takes_each_form_of_part(tiny, part):
    assert_right(tiny, asked(part, QUESTION), "<turn>user\n(<boi>)What?<turn>assistant\n", [picture(1)])


def test_a_tools_picture_is_shown_where_the_template_takes_only_a_string(tiny):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    other = {"type": "image_pil", "image_pil": picture(2)}
    messages = [
        *asked(other),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [URL_PART]},
    ]
    [result] = tiny.llm.chat(messages, greedy(1), use_tqdm=False)
    assert result.prompt.count("(<boi>)") == 2
    assert_right(tiny, messages, result.prompt, [picture(2), picture(1)])


def test_a_users_text_cannot_stand_for_a_picture(tiny):
    tokenizer = tiny.llm.get_tokenizer()
    request = tiny.llm.prepare_chat(asked(URL_PART, {"type": "text", "text": "<boi><image>"}))
    tokens = request.output.prompt_token_ids
    assert tokens.count(tokenizer.image_token_id) == 9
    assert tokens.count(tokenizer.boi_token_id) == 1


@pytest.mark.parametrize(
    ("text", "count", "says"),
    [("none", 1, "0 of <boi> for 1"), ("<boi><image>", 1, "Leave out any that were typed"), ("<boi>", 9, "limit is 8")],
)
def test_a_prompt_that_does_not_fit_its_pictures_is_refused(tiny, text, count, says):
    with pytest.raises(RequestError, match=says):
        generate(tiny.llm, [(text, [picture(1)] * count)])


def test_the_image_flag_and_a_batch_file_give_the_chats_prompt(tiny, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(PNG)
    expected = tiny.llm.prepare_chat(asked(URL_PART, QUESTION)).completions[0].sequence
    record = json.loads(json.dumps(_record("What?", [str(path)])))
    found = prepare(tiny.llm, record, greedy(), chat=False).completions[0].sequence
    assert (found.tokens, found.hash_keys) == (expected.tokens, expected.hash_keys)


def test_the_server_counts_the_pixels_that_a_request_holds(tiny):
    with_picture = tiny.llm.prepare_chat(asked(URL_PART, QUESTION))
    side = tiny.model.config.vision_config.image_size
    assert picture_bytes([with_picture]) >= 3 * side * side * 4
    assert picture_bytes([tiny.llm.prepare_chat(asked(QUESTION))]) == 0


def test_each_of_the_servers_chat_apis_takes_pictures(tiny, tmp_path):
    [expected] = tiny.llm.chat(asked(URL_PART, QUESTION), greedy(8, logprobs=0), use_tqdm=False)
    length = len(expected.prompt_token_ids)
    [first] = expected.outputs[0].logprobs[0].values()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png"}}
    block["source"]["data"] = base64.b64encode(PNG).decode()
    (tmp_path / "private.png").write_bytes(PNG)

    with serving(tmp_path, tiny.folder, "--max-seq-len=256") as server:

        def post(path, **body):
            return server.http.post(path, json={"model": "m", **body})

        chat = server.chat(asked(URL_PART, QUESTION), max_tokens=1, logprobs=True)
        assert chat.choices[0].logprobs.content[0].logprob == pytest.approx(first.logprob, abs=1e-4)
        assert post("/tokenize", messages=asked(URL_PART, QUESTION)).json()["tokens"] == expected.prompt_token_ids

        # A hit on all of the prompt's full blocks shows that these had the same picture.
        cached = (length - 1) // 32 * 32
        parts = {"type": "input_image", "image_url": data_url(PNG)}, {"type": "input_text", "text": "What?"}
        usage = post("/v1/responses", input=asked(*parts), max_output_tokens=16).json()["usage"]
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (length, cached)
        usage = post("/v1/messages", messages=asked(block, QUESTION), max_tokens=1).json()["usage"]
        assert usage["cache_read_input_tokens"] == cached > 0
        assert [server.metric(f"mm_cache_{kind}_total") for kind in ("queries", "hits")] == [4, 3]

        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        counts = []
        for content in ([QUESTION], [block, QUESTION]):
            result = {"type": "tool_result", "tool_use_id": "1", "content": content}
            messages = [*asked(QUESTION), {"role": "assistant", "content": [use]}, *asked(result)]
            counts.append(post("/v1/messages/count_tokens", messages=messages).json()["input_tokens"])
        assert counts[1] > counts[0] + 9

        bare = {"type": "image_url", "image_url": data_url(PNG)}
        assert '{"url": URL}' in refusal(post("/v1/chat/completions", messages=asked(bare)))["message"]
        for url, says in [(data_url(PNG[:99]), "Image 1 cannot be used"), (str(tmp_path / "private.png"), "data:")]:
            part = {"type": "image_url", "image_url": {"url": url}}
            assert says in refusal(post("/v1/chat/completions", messages=asked(part)))["message"]
