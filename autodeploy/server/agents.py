"""What /v1/responses and /v1/messages share. Their clients send new fields with each release, so those are ignored."""

import logging
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.adapters.catalog import for_adapter
from autodeploy.engine.intake import Intake
from autodeploy.engine.request import Request
from autodeploy.server import limits
from autodeploy.server.bodies import Generation, Json, JsonSchema, ResponseFormat
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.text.chat import Chat

log = logging.getLogger("autodeploy")

_MOST_NOTICES = 200
_noticed: set[tuple[str, str]] = set()


def ignore(what: str, name: object) -> None:
    """Say once that something is left out."""
    notice = (what, ascii(name)[:80])
    if notice not in _noticed and len(_noticed) < _MOST_NOTICES:
        _noticed.add(notice)
        log.warning("Requests have the %s %s, which is ignored.", *notice)


def function_tool(name: object, description: object, parameters: object, strict: object) -> Json:
    """In the form that chat templates take."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class AgentBody(Generation):
    """It also takes the sampling fields of a chat."""

    model_config = ConfigDict(extra="allow")

    n: Literal[1] = 1
    stream_options: Any = None
    tools: list[Json] = Field(default=[], max_length=limits.TOOLS)
    chat_template_kwargs: Json = Field(default={})

    def prepare(self, intake: Intake, chat: Chat, schema: JsonSchema | None, **own: Any) -> Request:
        """`own` has the sampling fields that the API spells in its own way."""
        for name in list(self.model_extra or ())[:_MOST_NOTICES]:
            ignore("field", name)
        # A forced call is the whole reply, so the format is for a later one.
        if schema and chat.tool_choice.mode != "required":
            self.response_format = ResponseFormat(type="json_schema", json_schema=schema)
        if isinstance(chat.tools, list) and len(chat.tools) > limits.TOOLS:
            raise ApiError(400, f"There are more than {limits.TOOLS} tools. Send fewer.", "tools")
        params: SamplingParams = self.params(logprobs=None, prompt_logprobs=None, **own)
        chat = replace(for_adapter(chat, current_exchange().adapter), format_allows_calls=schema is not None)
        # Agents ask for more tokens than most contexts hold.
        return intake.prepare_chat(chat, params, self.cache_salt, self.cut(), max_tokens_must_fit=False)
