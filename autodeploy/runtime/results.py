"""A step's results while they are on their way from the device."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from autodeploy.core.step import StepResult
from autodeploy.runtime.logprobs import ScoreTensors
from autodeploy.runtime.named_logprobs import NamedScores

NO_TOKEN = -2  # It fills a span's row of tokens after the last one that the span has gained.


@dataclass
class Arriving:
    """Host tensors that the device is still to fill."""

    tokens: Tensor | None = None  # [sampled spans, most tokens of a span]
    scores: ScoreTensors | None = None  # It has a row for each element of `tokens`.
    tops: list[int] = field(default_factory=list)  # Each sampled span asks for this many alternatives.
    named_scores: dict[int, NamedScores] = field(default_factory=dict)  # The keys count the sampled spans.
    prompt_scores: list[tuple[int, ScoreTensors]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        result = StepResult([], prompt_scores=[(span, scores.rows()) for span, scores in self.prompt_scores])
        if self.tokens is None:
            return result
        width = self.tokens.shape[1]
        result.tokens = self.tokens.tolist()
        if width > 1:
            result.tokens = [[token for token in row if token != NO_TOKEN] for row in result.tokens]
        if self.scores:
            rows = self.scores.rows([top for top in self.tops for _ in range(width)])
            result.logprobs = [rows[span * width : span * width + len(own)] for span, own in enumerate(result.tokens)]
            for span, named in self.named_scores.items():
                result.logprobs[span] = named.added_to(result.logprobs[span])
        return result
