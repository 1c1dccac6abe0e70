"""What OpenAI's chats and completions share: an answer is a list of choices, and a stream has one in each chunk."""

import time
from abc import abstractmethod

from autodeploy.core.scores import ScoreRow
from autodeploy.engine.request import Request
from autodeploy.server.answer import DONE, Answer, Delta, Json, data_line
from autodeploy.server.bodies import Generation, StreamOptions
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.logprobs import LogprobFormatter
from autodeploy.server.service import Service

_OF_THE_PROMPT = ("prompt_token_ids", "prompt_logprobs")
_ALL_USAGE = StreamOptions(include_usage=True, continuous_usage_stats=True)


class Choices(Answer):
    id_prefix: str
    whole_object: str
    chunk_object: str
    has_one_prompt = False  # vLLM then puts the prompt's fields beside the choices

    def __init__(self, service: Service, body: Generation, prompts: int = 1) -> None:
        super().__init__(service, body.stream, prompts * body.n)
        settings = service.settings
        by_id = body.return_tokens_as_token_ids
        if by_id is None:
            by_id = settings.return_tokens_as_token_ids
        self.formatter = LogprobFormatter(service.intake, by_id)
        self._options = _ALL_USAGE if settings.enable_force_include_usage else body.stream_options
        self._body = body
        self._with_ids = body.return_token_ids or service.intake.tokenizer is None
        self._prompt_rows: list[ScoreRow] = []
        self._envelope = {
            "id": f"{self.id_prefix}-{current_exchange().id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }

    @abstractmethod
    def prompts(self) -> list[Request]:
        """Called in a worker thread."""

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """The endpoint's own fields."""

    def logprob_count(self, field: str, asked: int | None) -> int | None:
        """How many of the likeliest tokens a field asks for, if the server allows that. -1 is the whole vocabulary."""
        count = self.service.intake.vocab_size if asked == -1 else asked
        limit = self.service.settings.max_logprobs
        if count is not None and limit != -1 and count > limit:
            message = f"{field} asks for {count} tokens, and the limit is {limit}. Lower it, or raise --max-logprobs."
            raise ApiError(400, message, field)
        return count

    def requests(self) -> list[Request]:
        requests = self.prompts()
        for request in requests:
            for completion in request.completions:
                completion.keeps_stop_token = self._body.include_stop_str_in_output
        return requests

    def whole(self, deltas: list[Delta]) -> Json:
        unasked = dict.fromkeys(["token_ids", *_OF_THE_PROMPT])
        return self._enclose([unasked | self.render(delta) for delta in deltas]) | {"usage": self.usage_fields()}

    def chunks(self, deltas: list[Delta]) -> bytes:
        chunks = [self._enclose([self.render(delta)]) for delta in deltas]
        if self._options.include_usage:
            for chunk in chunks:
                chunk["usage"] = self.usage_fields() if self._options.continuous_usage_stats else None
        return b"".join(map(data_line, chunks))

    def last_chunks(self) -> bytes:
        if self._options.include_usage:
            return data_line(self._enclose([]) | {"usage": self.usage_fields()}) + DONE
        return DONE

    def failure(self, error: ApiError) -> bytes:
        return data_line(error.body) + DONE

    def usage_fields(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _enclose(self, choices: list[Json]) -> Json:
        answer = {**self._envelope, "choices": choices}
        if self.has_one_prompt and choices:
            answer |= {key: choices[0][key] for key in _OF_THE_PROMPT if key in choices[0]}
            if answer.get("prompt_logprobs"):  # A generator can be written only once.
                answer["prompt_logprobs"] = self.formatter.for_prompt(self._prompt_rows)
        return answer

    def render(self, delta: Delta) -> Json:
        output = delta.output
        choice: Json = {"index": delta.index, "finish_reason": output.finish_reason}
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._with_ids:
            choice["token_ids"] = output.token_ids[delta.start :]
        if not delta.start and self._body.return_token_ids:
            choice["prompt_token_ids"] = delta.prompt.prompt_token_ids
        if not delta.start and self._body.prompt_logprobs is not None:
            self._prompt_rows = delta.prompt_rows
            choice["prompt_logprobs"] = self.formatter.for_prompt(self._prompt_rows)
        return choice | self.choice(delta)
