"""Log-probabilities in OpenAI's two shapes, and in vLLM's for prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

from autodeploy.core.outputs import Logprob, Logprobs
from autodeploy.core.scores import ScoreRow, first_logprob, read_row
from autodeploy.engine.intake import Intake

_FLOOR = -9999.0  # JSON has no infinity


class LogprobFormatter:
    """Gives log-probabilities with their tokens' names. With `by_id`, or without a tokenizer, a name is token_id:N.

    Long lists are generators, so that `to_json` holds one position at a time and lets other threads run between them.
    """

    def __init__(self, intake: Intake, by_id: bool) -> None:
        self._tokenizer = intake.tokenizer
        self._by_id = by_id or intake.tokenizer is None
        self._vocabulary = intake.grammars.vocabulary()

    def for_chat(self, rows: Sequence[ScoreRow], top: int) -> dict[str, Any]:
        def position(scores: Logprobs) -> dict[str, Any]:
            entries = {token: self._entry(token, score) for token, score in scores.items()}
            likeliest = sorted(scores, key=lambda token: scores[token].rank)[:top]
            return entries[next(iter(scores))] | {"top_logprobs": [entries[token] for token in likeliest]}

        return {"content": (position(read_row(row)) for row in rows), "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[ScoreRow | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """`offset` is where the first token starts in the text. Also gives where the last one ends."""
        offsets = []
        for token in tokens:
            offsets.append(max(offset, 0))
            offset += self.length(token)
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [row and _number(first_logprob(row)) for row in rows],
            "top_logprobs": (row and self._by_name(read_row(row)) for row in rows),
            "text_offset": offsets,
        }, offset

    def for_prompt(self, rows: Sequence[ScoreRow]) -> Iterator[Any]:
        """Nothing comes before the first token, so it has no row."""

        def entry(token: int, score: Logprob) -> dict[str, Any]:
            return {"logprob": _number(score.logprob), "rank": score.rank, "decoded_token": self._name(token)}

        yield None
        for row in rows:
            yield {str(token): entry(token, score) for token, score in read_row(row).items()}

    def length(self, token: int) -> int:
        """How many characters start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))

    def _entry(self, token: int, score: Logprob) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": _number(score.logprob), "bytes": list(self._bytes(token))}

    def _by_name(self, scores: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, score in scores.items():
            name = self._name(token)
            named[f"token_id:{token}" if name in named else name] = _number(score.logprob)  # two ids can spell the same
        return named

    def _name(self, token: int) -> str:
        if self._by_id:
            return f"token_id:{token}"
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _bytes(self, token: int) -> bytes:
        if self._vocabulary is not None:
            return self._vocabulary.decode_bytes([token])
        if self._tokenizer is None or token >= len(self._tokenizer):
            return b""
        return self._tokenizer.decode([token]).encode()


def _number(logprob: float) -> float:
    return max(logprob, _FLOOR)
