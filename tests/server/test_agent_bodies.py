"""From the bodies of the agents' APIs to chats, with nothing of the client's text lost."""

import pytest

from autodeploy import RequestError
from autodeploy.server.errors import ApiError
from autodeploy.server.messages.body import ATTRIBUTION, MessagesBody
from autodeploy.server.responses.body import ResponsesBody


def test_a_system_prompt_that_a_proxy_has_joined_to_the_billing_line_is_kept():
    body = MessagesBody(system=f"{ATTRIBUTION}: cch=1;\n\nBe brief.", messages=[{"role": "user", "content": "a"}])
    assert body.chat().messages[0] == {"role": "system", "content": "Be brief."}


def test_a_document_comes_with_its_title_and_its_context():
    document = {"type": "document", "title": "Lease", "context": "Expired.", "source": {"type": "text", "data": "Rent"}}
    [message] = MessagesBody(messages=[{"role": "user", "content": [document]}]).chat().messages
    assert message["content"] == "Lease\nExpired.\nRent"


def test_the_items_of_a_turn_are_joined_and_the_body_stays_as_it_was():
    def said(text):
        return {"role": "assistant", "content": [{"type": "output_text", "text": text}]}

    thoughts = [{"type": "reasoning", "summary": [{"text": text}]} for text in "xy"]
    body = ResponsesBody(input=[*thoughts, said("a"), {"type": "function_call", "name": "f"}, said("b"), said("c")])
    for _ in range(2):
        [turn] = body.chat().messages
        assert turn["reasoning_content"] == "x\ny"
        assert [part["text"] for part in turn["content"]] == ["a", "b", "c"]


def test_a_namespace_can_neither_hide_a_tool_nor_multiply_a_long_name():
    def namespace(name):
        return {"type": "namespace", "name": name, "tools": [{"type": "function", "name": "b"}]}

    with pytest.raises(ApiError) as refusal:
        ResponsesBody(input="a", tools=[{"type": "function", "name": "a__b"}, namespace("a")]).chat()
    assert "both be shown to the model as a__b" in refusal.value.message
    with pytest.raises(RequestError, match="over 256 characters"):
        ResponsesBody(input="a", tools=[namespace("a" * 256)]).chat()
