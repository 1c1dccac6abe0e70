"""Reasoning and calls through all three APIs, with the clients that agents use.

The model has random weights. A grammar with one choice makes it write what a test needs.
"""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.helpers import save_tiny
from tests.server.running import KEY, refusal, serving
from tests.text.templates import FOLDER, byte_tokenizer

CONTEXT = 2048
QUESTION = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
CLAUDE_TOOLS = [{"name": "weather", "description": "Looks.", "input_schema": CITY}]


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


THOUGHT = "<think>\nHm.\n</think>\n\n"
CALLS = f"{THOUGHT}So.\n{call(city='A')}\n{call(city='B')}"
ANSWER = f"{THOUGHT}Sun."


def writes(text):
    return {"structured_outputs": {"choice": [text]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = byte_tokenizer((FOLDER / "qwen3.jinja").read_text(), with_tokens=True)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    save_tiny(folder, "llama", eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    with serving(tmp_path_factory.mktemp("log"), folder, f"--max-seq-len={CONTEXT}") as running:
        yield running


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)


def events(response):
    assert response.status_code == 200, response.text
    lines = response.text.splitlines()
    found = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [f"event: {event['type']}" for event in found] == [line for line in lines if line.startswith("event: ")]
    return found


def prompt_of(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]


def chat_both_ways(server, text, **fields):
    """The reasoning, content, calls and finish reason."""

    def summary(choice):
        message = choice.message.to_dict()
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = [each.function.arguments for each in choice.message.tool_calls or []]
        return message.get("reasoning"), message["content"] or None, calls, choice.finish_reason

    fields = {"messages": QUESTION, "tools": CHAT_TOOLS, "extra": writes(text) | fields.pop("extra", {}), **fields}
    return server.chat_both_ways(summary, **fields)


def test_a_chat_gives_reasoning_text_and_calls_apart(server):
    assert chat_both_ways(server, CALLS) == ("Hm.", "So.", ['{"city": "A"}', '{"city": "B"}'], "tool_calls")
    assert chat_both_ways(server, ANSWER, extra={"include_reasoning": False}) == (None, "Sun.", [], "stop")
    usage = server.chat(extra=writes(ANSWER)).usage
    assert (usage.completion_tokens_details.reasoning_tokens, usage.completion_tokens) == (7, 13)


def test_a_malformed_call_is_text_and_one_that_is_cut_off_leaks_nothing(server):
    broken = call(city="A").replace('"A"', "A")
    assert chat_both_ways(server, broken) == (None, broken, [], "stop")
    assert chat_both_ways(server, CALLS, max_tokens=40) == ("Hm.", "So.", [], "length")


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": False},
    ],
)
def test_each_switch_turns_the_thinking_off(server, switch):
    own = prompt_of(server, QUESTION, chat_template_kwargs={"enable_thinking": False})
    assert prompt_of(server, QUESTION, **switch) == own != prompt_of(server, QUESTION)


def test_a_prompt_can_be_cut(server):
    whole = prompt_of(server, QUESTION)
    for side, kept in (("left", whole[-5:]), ("right", whole[:5])):
        cut = {"truncate_prompt_tokens": 5, "truncation_side": side, "return_token_ids": True}
        assert server.chat(QUESTION, cut, max_tokens=1).prompt_token_ids == kept


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_agents_sdk_finishes_a_tool_loop(server, stream):
    script = writes(f"{THOUGHT}{call(city='A', unit=None)}\n{call(city='B', unit='C')}")
    asked = []

    @agents.function_tool
    def weather(city: str, unit: str | None = None) -> str:
        asked.append(city)
        script.update(writes(ANSWER))
        return "Sunny."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
            agent = agents.Agent("Forecaster", tools=[weather], model=agents.OpenAIResponsesModel("m", client))
            agent.model_settings.extra_body = script
            config = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, "Weather?", run_config=config, max_turns=2)
            result = agents.Runner.run_streamed(agent, "Weather?", run_config=config, max_turns=2)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert (result.final_output, sorted(asked)) == ("Sun.", ["A", "B"])
    first, second = (response.usage for response in result.raw_responses)
    # All that the first turn computed is reused, but for its last block.
    assert second.input_tokens_details.cached_tokens >= first.total_tokens - 32


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk_finishes_a_tool_loop(claude, stream):
    def ask(messages, text):
        fields = {"model": "claude", "max_tokens": 8000, "messages": messages, "tools": CLAUDE_TOOLS}
        if not stream:
            return claude.messages.create(**fields, extra_body=writes(text))
        with claude.messages.stream(**fields, extra_body=writes(text)) as answer:
            return answer.get_final_message()

    first = ask(QUESTION, CALLS)
    thinking, text, *uses = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "So.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": "A"}), ("weather", {"city": "B"})]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sunny."} for use in uses]
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(messages, ANSWER)
    assert (second.content[-1].text, second.stop_reason) == ("Sun.", "end_turn")
    counted = claude.messages.count_tokens(model="claude", messages=messages, tools=CLAUDE_TOOLS).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    computed = first.usage.input_tokens + first.usage.cache_read_input_tokens + first.usage.output_tokens
    assert second.usage.cache_read_input_tokens >= computed - 32


def codex_request(history=(), **fields):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    return {
        "model": "m",
        "instructions": "Code.",
        "input": [message("developer", "Sandbox."), message("user", "Context."), message("user", "Go."), *history],
        "tools": [
            {"type": "namespace", "name": "mcp", "description": "", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "s: x"}},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "stream": True,
        "stream_options": {"reasoning_summary_delivery": "sequential"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn": "1"},
        **fields,
    }


def test_tools_may_be_declared_among_the_items(server):
    declared = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", **FUNCTION}]}
    body = {"input": [declared, *QUESTION], **writes(THOUGHT + call(city="A"))}
    assert server.http.post("/v1/responses", json=body).json()["output"][-1]["name"] == "weather"


def test_codex_gets_its_tools_back_under_their_own_names(server):
    reply = "\n".join([f"{THOUGHT}So.", call("mcp__weather", city="A"), call("patch", input="*** x\n")])
    stream = events(server.http.post("/v1/responses", json=codex_request(**writes(reply))))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", "response.completed")
    items = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert items == stream[-1]["response"]["output"]
    reasoning, text, function, custom = items
    assert (function["namespace"], function["name"], function["arguments"]) == ("mcp", "weather", '{"city": "A"}')
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "*** x\n")
    for kind, whole in (
        ("reasoning_text", "Hm."),
        ("output_text", "So."),
        ("function_call_arguments", '{"city": "A"}'),
    ):
        assert "".join(event["delta"] for event in stream if event["type"] == f"response.{kind}.delta") == whole

    results = [
        {"type": "function_call_output", "call_id": function["call_id"], "output": "Sunny."},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done."},
    ]
    history = [reasoning | {"content": None}, text, function, custom, *results]
    again = Response.model_validate(
        server.http.post("/v1/responses", json=codex_request(history, stream=False, **writes(ANSWER))).json()
    )
    assert again.output_text == "Sun."
    assert again.usage.input_tokens_details.cached_tokens >= stream[-1]["response"]["usage"]["total_tokens"] - 32
    assert server.log.read_text().count("'web_search', which is ignored") == 1


def claude_code_request(version, **fields):
    cached = {"cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "No."}]}
    return {
        "model": "claude-sonnet-4-5",
        "max_tokens": 64000,
        "stream": True,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version={version};"},
            {"type": "text", "text": "Code.", **cached},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Context."}, {"type": "text", "text": "Go."}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, use]},
            {"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "Note.", **cached}]},
            {"role": "system", "content": "Late."},
        ],
        "tools": [*CLAUDE_TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "a"},
        **fields,
    }


def test_claude_codes_changing_first_block_does_not_spoil_the_prefix_cache(server):
    for version in ("1", "2"):
        response = server.http.post("/v1/messages?beta=true", json=claude_code_request(version, **writes(ANSWER)))
        stream = events(response)
    kinds = [event["type"] for event in stream if event["type"] != "content_block_delta"]
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 2,
        "message_delta",
        "message_stop",
    ]
    usage = stream[0]["message"]["usage"]
    assert usage["input_tokens"] <= 32 < usage["cache_read_input_tokens"]


def test_each_api_says_in_its_own_way_that_the_prompt_is_too_long(server):
    text = "a" * CONTEXT
    error = server.http.post("/v1/messages", json={"messages": [{"role": "user", "content": text}]}).json()["error"]
    count = len(prompt_of(server, [{"role": "user", "content": text}]))
    assert error == {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {count} tokens > {CONTEXT} maximum",
    }
    assert refusal(server.http.post("/v1/responses", json={"input": text}))["code"] == "context_length_exceeded"
    last = events(server.http.post("/v1/responses", json={"input": text, "stream": True}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_each_api_says_in_its_own_way_why_a_reply_ended(server, claude):
    cut = server.client.responses.create(model="m", input="?", max_output_tokens=3, extra_body=writes(ANSWER))
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    fields = {"model": "m", "messages": QUESTION, "extra_body": writes(ANSWER)}
    assert claude.messages.create(max_tokens=3, **fields).stop_reason == "max_tokens"
    stopped = claude.messages.create(max_tokens=30, stop_sequences=["n."], **fields)
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == ("Su", "stop_sequence", "n.")


def test_forced_calls_and_formats_hold_on_the_new_routes(server, claude):
    schema = {**CITY, "properties": {"city": {"enum": ["A"]}}, "additionalProperties": False}
    tool = {"type": "function", "name": "weather", "parameters": schema, "strict": True}
    fields = {"model": "m", "input": "?", "reasoning": {"effort": "none"}}
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    named = {"type": "function", "name": "weather"}
    [item] = server.client.responses.create(tools=[tool], tool_choice=named, text=text, **fields).output
    assert item.arguments == server.client.responses.create(text=text, **fields).output_text == '{"city": "A"}'
    fields = {"model": "m", "messages": QUESTION, "max_tokens": 99, "thinking": {"type": "disabled"}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    [use] = claude.messages.create(tools=[{"name": "f", "input_schema": schema}], tool_choice=choice, **fields).content
    [text] = claude.messages.create(
        output_config={"format": {"type": "json_schema", "schema": schema}}, **fields
    ).content
    assert use.input == json.loads(text.text) == {"city": "A"}


@pytest.mark.parametrize(
    ("path", "body", "says"),
    [
        ("responses", {"input": "?", "previous_response_id": "a"}, "Nothing is stored"),
        ("responses", {"input": "?", "include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "Nothing is stored"),
        ("responses", {"input": [7]}, "cannot be read"),
        ("responses", {"input": []}, "non-empty"),
        ("responses", {"input": "?", "tools": [{"type": "function"}]}, "a type and a name"),
        ("responses", {"input": "?", "tool_choice": {"type": "function", "name": "f"}}, "not in tools"),
        ("messages", {"messages": []}, "must not be empty"),
        ("messages", {"messages": [{"role": "user", "content": 7}]}, "list of blocks"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "text and image parts"),
        ("messages", {"messages": QUESTION, "tools": [{"input_schema": {}}]}, "tools.0"),
        ("messages/count_tokens", {"messages": QUESTION, "tool_choice": {"type": "some"}}, "tool_choice must"),
    ],
)
def test_a_bad_request_is_refused(server, path, body, says):
    response = server.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert says in response.json()["error"]["message"]
    assert ("type" in response.json()) == path.startswith("messages")


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "object", "propertyNames": {"pattern": "^a"}},
        {"type": "string", "pattern": "^(?!a)"},
        {"type": "string", "format": "odd"},
    ],
)
def test_a_format_that_is_not_strict_is_enforced_as_far_as_it_can_be(server, odd):
    def answer(strict):
        schema = {"type": "object", "properties": {"a": odd}, "required": ["a"]}
        wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        body = {"messages": QUESTION, "response_format": wanted, "max_tokens": 6, "enable_thinking": False}
        return server.http.post("/v1/chat/completions", json=body)

    assert answer(strict=False).json()["choices"][0]["message"]["content"] == '{"a": '
    refusal(answer(strict=True))
