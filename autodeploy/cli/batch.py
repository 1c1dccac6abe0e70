"""Run a JSON Lines file of requests. A bad line spoils only itself, and a run that was cut short can go on."""

import dataclasses
import hashlib
import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autodeploy.cli.earlier_results import EarlierResults
from autodeploy.cli.input_file import Record, parse_line
from autodeploy.cli.options import Target
from autodeploy.cli.output_file import REQUEST_KEY, Write, partial_results, results
from autodeploy.cli.terminal import progress, say
from autodeploy.core.lora_request import ADAPTER, LoRARequest
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from autodeploy.engine.request import Request
    from autodeploy.llm import LLM

# The settings that say which model answers, and how. The others, such as a batch size, may change on resuming.
_MODEL_SETTINGS = {"model", "revision", "tokenizer", "chat_template", "model_kwargs", "quantization", "load_format"}
_MODEL_SETTINGS |= {"base_model", "generation_config", "override_generation_config", "chat_config", "seed"}


def prepare(llm: "LLM", record: Record, defaults: SamplingParams, chat: bool, adapter: str | None = None) -> "Request":
    """A request's own adapter and sampling fields win over the flags."""
    given = {key: value for key, value in record.items() if value is not None and key != "id"}
    prompt = given.pop("prompt", None)
    messages = given.pop("messages", None)
    tools = given.pop("tools", None)
    adapter = given.pop("adapter", adapter)
    if (prompt is None) == (messages is None):
        keys = ", ".join(map(repr, record)) or "none"
        raise RequestError(f'A request needs a value for either "prompt" or "messages". Its keys are {keys}.')
    # pandas writes 12.0 for 12 in a column with gaps.
    given |= {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    params = SamplingParams(**vars(defaults) | given)
    if chat and messages is None:
        messages = [{"role": "user", "content": prompt}]
    found = None if adapter is None else llm.find_adapter(LoRARequest(adapter))
    if messages is not None:
        return llm.prepare_chat(messages, params, tools, found)
    if tools is not None:
        raise RequestError('"tools" needs "messages" or --chat.')
    return llm.prepare(prompt, params, found)


@dataclass
class Batch:
    target: Target
    lines: dict[int, str]  # They are the requests, by line number.
    where: str  # It goes before a line's number in a message.
    params: SamplingParams
    chat: bool
    adapter: str | None = None  # It is for the requests that name none.
    failed: int = 0

    def run(self, output: Path | None, resume: bool) -> None:
        earlier = EarlierResults(partial_results(output) if output and resume else {})
        # The output comes first, so that a wrong path costs no start-up.
        with results(output) as write, self.target.start() as llm:
            requests = self._prepare(llm, write, earlier)
            if resume:
                done = len(self.lines) - self.failed - len(requests)
                say(f"{done} of {len(self.lines)} requests have results from an earlier run.")
            if count := earlier.without_digest:
                say(f"{count} of them are from release 0.1.0, which did not record the model or the sampling flags.")
            self._generate(llm, write, requests)
            if self.failed == len(self.lines):
                raise RequestError("No request could run.")
        earlier.remove_files()
        if self.failed:
            raise RequestError(f"{self.failed} of {len(self.lines)} requests could not run. The rest have results.")

    def _prepare(self, llm: "LLM", write: Write, earlier: EarlierResults) -> dict["Request", Record]:
        """The requests that are still to run, each with the keys that its result starts with."""
        context = self._context()
        requests = {}
        for number, line in self.lines.items():
            label: Record = {"line": number}
            try:
                record = parse_line(line)
                if "id" in record:
                    label["id"] = record["id"]
                request = prepare(llm, record, self.params, self.chat, self.adapter)
            except RequestError as error:
                self._fail(write, label, error)
                continue
            digest = request.completions[0].sequence.extras.get(ADAPTER)
            asked = [context, record, digest] if digest else [context, record]
            label[REQUEST_KEY] = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
            if result := earlier.take(label, request):
                write(result)
            else:
                requests[request] = label
        return requests

    def _context(self) -> str:
        """What all results depend on. Defaults are left out, so that a release with more fields gives the same."""
        settings = self.target.config.model_dump(include=_MODEL_SETTINGS, exclude_defaults=True)
        defaults = vars(SamplingParams())
        flags = {name: value for name, value in vars(self.params).items() if value != defaults[name]}
        return repr((sorted(settings.items()), sorted(flags.items()), self.chat))

    def _generate(self, llm: "LLM", write: Write, requests: dict["Request", Record]) -> None:
        by_id = {request.output.request_id: request for request in requests}
        updates = llm.stream(requests, keep_going=True)
        with progress("Generating", len(requests)) as advance, closing(updates):
            for result in updates:
                if not result.finished:
                    continue
                request = by_id[result.request_id]
                if request.error:
                    self._fail(write, requests[request], request.error)
                else:
                    fields = dataclasses.asdict(result)
                    del fields["request_id"], fields["finished"]
                    write(requests[request] | fields)
                advance()

    def _fail(self, write: Write, label: Record, error: Exception) -> None:
        self.failed += 1
        say(f"{self.where}{label['line']}: {error}")
        write({**label, "error": str(error)})
