"""Log-probabilities in OpenAI's two shapes, and in vLLM's for prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

from autodeploy.core.outputs import Logprob, Logprobs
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

    def for_chat(self, positions: Sequence[Logprobs], top: int) -> dict[str, Any]:
        def position(scores: Logprobs) -> dict[str, Any]:
            entries = {token: self._entry(token, score) for token, score in scores.items()}
            likeliest = sorted(scores, key=lambda token: scores[token].rank)[:top]
            return entries[next(iter(scores))] | {"top_logprobs": [entries[token] for token in likeliest]}

        return {"content": (position(scores) for scores in positions), "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], positions: Sequence[Logprobs | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """`offset` is where the first token starts in the text. Also gives where the last one ends."""
        offsets = []
        for token in tokens:
            offsets.append(max(offset, 0))
            offset += self.length(token)
        actual = [scores and _number(scores[token]) for token, scores in zip(tokens, positions, strict=True)]
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": actual,
            "top_logprobs": (scores and self._by_name(scores) for scores in positions),
            "text_offset": offsets,
        }, offset

    def for_prompt(self, positions: Sequence[Logprobs | None]) -> Iterator[Any]:
        def entry(token: int, score: Logprob) -> dict[str, Any]:
            return {"logprob": _number(score), "rank": score.rank, "decoded_token": self._name(token)}

        return (scores and {str(token): entry(token, scores[token]) for token in scores} for scores in positions)

    def length(self, token: int) -> int:
        """How many characters start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))

    def _entry(self, token: int, score: Logprob) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": _number(score), "bytes": list(self._bytes(token))}

    def _by_name(self, scores: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, score in scores.items():
            name = self._name(token)
            named[f"token_id:{token}" if name in named else name] = _number(score)  # two ids can spell the same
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
        known = self._tokenizer is not None and token < len(self._tokenizer)
        return self._tokenizer.decode([token]).encode() if known else b""


def _number(score: Logprob) -> float:
    return max(score.logprob, _FLOOR)
