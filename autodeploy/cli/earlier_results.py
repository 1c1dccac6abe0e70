"""The results in the .partial files of earlier runs, which `--resume` goes on from."""

from pathlib import Path
from typing import TYPE_CHECKING

from autodeploy.cli.input_file import Record
from autodeploy.cli.output_file import REQUEST_KEY
from autodeploy.cli.terminal import say

if TYPE_CHECKING:
    from autodeploy.engine.request import Completion, Request


class EarlierResults:
    def __init__(self, files: dict[Path, list[Record]]) -> None:
        self._files = files
        self._by_line: dict[int, list[Record]] = {}
        for records in files.values():
            for record in records:
                self._by_line.setdefault(record.get("line", 0), []).append(record)
        self.without_digest = 0  # This many were taken from release 0.1.0, which recorded no model and no flags.

    def take(self, label: Record, request: "Request") -> Record | None:
        """The result of this very request, if there is one."""
        candidates = self._by_line.get(label["line"], [])
        same = [record for record in candidates if _answers(record, label, request)]
        candidates[:] = [record for record in candidates if record not in same]
        if not same:
            return None
        if REQUEST_KEY in same[0]:
            return same[0]
        self.without_digest += 1
        return _with_messages(same[0], request)

    def remove_files(self) -> None:
        """A file with a result that was not taken belongs to another input, or to other flags."""
        for file, records in self._files.items():
            if left := sum(record in self._by_line[record.get("line", 0)] for record in records):
                say(f"{file} is kept: {left} of its results were for other requests, flags or settings.")
            else:
                file.unlink(missing_ok=True)


def _answers(result: Record, label: Record, request: "Request") -> bool:
    if REQUEST_KEY in result:
        return result[REQUEST_KEY] == label[REQUEST_KEY]
    # Without a digest, all that shows in the result must fit the request.
    return (
        result.get("id") == label.get("id")
        and result.get("prompt_token_ids") == request.output.prompt_token_ids
        and (result.get("prompt_logprobs") is None) == (request.output.prompt_logprobs is None)
        and len(result["outputs"]) == len(request.completions)
        and all(map(_fits, result["outputs"], request.completions))
    )


def _fits(output: Record, completion: "Completion") -> bool:
    room = completion.sequence.max_len - completion.sequence.prompt_len
    length = len(output["token_ids"])
    has_its_length = length == room if output["finish_reason"] == "length" else length <= room
    return has_its_length and (output["logprobs"] is None) == (completion.output.logprobs is None)


def _with_messages(result: Record, request: "Request") -> Record:
    """Release 0.1.0 wrote no `message`. It is read from the stored tokens, as if the model had just written them."""
    from autodeploy.engine.events import Progress

    outputs = []
    for output, completion in zip(result["outputs"], request.completions, strict=True):
        completion.extend(Progress(completion.sequence.id, output["token_ids"], None, output["finish_reason"], None))
        outputs.append(output | {"message": completion.output.message})
    return result | {"outputs": outputs}
