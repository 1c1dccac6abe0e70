"""The plain data that passes between an encoder and whoever asks it for results."""

import itertools
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from autodeploy.core.encoder_input import Tokens
from autodeploy.core.outputs import EncodeOutput
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.text.prompts import Prompt

POOLINGS = ("mean", "cls", "last", "none")

_ids = itertools.count()

Row = NDArray[np.float32]  # one sequence's result; with pooling "none", a matrix with a row for each token


@dataclass(frozen=True)
class Wanted:
    """Which result to make of a sequence. None is the model's own choice. A batch has one of these."""

    pooling: str | None = None
    normalize: bool | None = None
    dimensions: int | None = None  # how many of an embedding's values to keep
    activation: Literal["score", "probabilities"] | None = None  # of a classifier's logits


@dataclass(frozen=True)
class EncoderFacts:
    kind: Literal["embed", "classify", "generate"]  # what the checkpoint is for
    max_len: int
    vocab_size: int
    prefix: str  # goes before every text
    lower_case: bool
    hidden_size: int | None  # None if the hidden states are not exposed
    result_size: int
    shorter_sizes: range | tuple[int, ...]  # to which the model was trained to have its embeddings cut
    labels: tuple[str, ...]
    max_batch_size: int
    max_num_tokens: int
    on_gpu: bool

    def check(self, wanted: Wanted) -> None:
        if wanted.pooling not in (None, *POOLINGS):
            raise RequestError(f"pooling must be one of {', '.join(POOLINGS)}, not {brief(wanted.pooling)}.")
        if not isinstance(wanted.normalize, bool | None):
            raise RequestError(f"normalize must be True, False or None, not {brief(wanted.normalize)}.")
        if wanted.pooling and self.hidden_size is None:
            raise RequestError(
                "This model's hidden states are not exposed. Enable gather_logits, or leave out pooling."
            )
        if wanted.activation and self.kind != "classify":
            raise RequestError("This model is not a classifier. Use it to embed or encode.")
        if wanted.dimensions not in (None, self.result_size) and wanted.dimensions not in self.shorter_sizes:
            raise RequestError(self._other_dimensions(wanted.dimensions), "dimensions")

    def scoring(self, use_activation: bool = True) -> Wanted:
        """What to ask for the sequences of `Texts.for_scoring`."""
        if self.kind == "embed":
            return Wanted(normalize=True)
        if self.kind == "classify" and self.result_size == 1:
            return Wanted(activation="score" if use_activation else None)
        raise RequestError("Scoring needs an embedding model or a classifier with one label. Use encode instead.")

    def scores(self, rows: list[Row], pairs: int) -> list[float]:
        """From the results for `Texts.for_scoring`: a reranker's outputs, or an embedding model's cosines."""
        if self.kind == "classify":
            return [float(row[0]) for row in rows]
        queries = rows[: len(rows) - pairs]
        documents = rows[len(queries) :]
        return [float(queries[index % len(queries)] @ document) for index, document in enumerate(documents)]

    def _other_dimensions(self, dimensions: int | None) -> str:
        refusal = f"dimensions is {dimensions}, but this model's embeddings have {self.result_size} values"
        if isinstance(self.shorter_sizes, range):
            return f"{refusal}. Ask for 1 to {self.result_size}."
        if self.shorter_sizes:
            return f"{refusal}, and may be cut only to {', '.join(map(str, self.shorter_sizes))}."
        return (
            f"{refusal}, and its config does not say that they may be cut. Leave it out, or for a Matryoshka model "
            "set model_kwargs.is_matryoshka."
        )


def encode_outputs(prompts: list[Prompt], sequences: list[Tokens], rows: list[Row]) -> list[EncodeOutput]:
    import torch  # The server's process never gets here.

    outputs = []
    for prompt, sequence, row in zip(prompts, sequences, rows, strict=True):
        text = prompt if isinstance(prompt, str) else None
        outputs.append(EncodeOutput(str(next(_ids)), text, sequence.ids, torch.from_numpy(row)))
    return outputs


def check_finite(row: Row) -> None:
    if not np.isfinite(row).all():
        raise AutoDeployError("The model's result is not finite. In float16 that is an overflow: use bfloat16.")
