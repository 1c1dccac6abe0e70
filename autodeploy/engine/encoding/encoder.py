"""Run sequences through an encoder in packed batches, and finish its results."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.configs.schema import Config
from autodeploy.core.encoder_input import Tokens
from autodeploy.core.outputs import EncodeOutput
from autodeploy.core.providers import Limits
from autodeploy.engine.encoding.facts import EncoderFacts, Row, Wanted, check_finite, encode_outputs
from autodeploy.engine.encoding.texts import Options, Texts, as_texts
from autodeploy.errors import UnsupportedModelError
from autodeploy.model.readout.readout import Readout
from autodeploy.model.readout.sentence_pipeline import score_activation
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.runtime.encoder_batch import DUMMY, buckets
from autodeploy.runtime.encoder_runner import EncoderRunner
from autodeploy.runtime.inputs import GraphInputs
from autodeploy.runtime.network import Network
from autodeploy.text.prompts import Prompt
from autodeploy.transforms.program import Program

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_KINDS: dict[Task, Literal["embed", "classify", "generate"]] = {
    Task.EMBED: "embed",
    Task.CLASSIFY: "classify",
    Task.GENERATE: "generate",
}


class Encoder:
    def __init__(
        self,
        source: Source,
        program: Program,
        network: Network,
        tokenizer: "PreTrainedTokenizerBase | None",
        config: Config,
    ) -> None:
        if any(spec.kind == "recurrent" for spec in program.caches.values()):
            raise UnsupportedModelError("A model with a recurrent state cannot encode. Use it to generate.")
        self._source = source
        self._config = config
        self._device = program.device
        if source.task is Task.GENERATE:
            shape = -1, *network.hidden_row.shape
            self._readout = Readout("last", lambda rows: network.head(rows.to(program.dtype).view(shape)))
            max_len = program.max_seq_len
        else:
            self._readout = source.readout()
            stated = self._readout.max_len or getattr(tokenizer, "model_max_length", program.max_seq_len)
            max_len = min(program.max_seq_len, config.max_seq_len or stated)

        def hidden_states(inputs: dict[str, Any]) -> Tensor:
            # A provider that has seen no step gives what plain text needs. A long text may be more than a step.
            limits = Limits(program.device, config.max_batch_size, len(inputs["tokens"]))
            rows = network.body(GraphInputs(program, limits).inputs(inputs))
            return rows.flatten(1) if source.task is Task.GENERATE else network.head(rows)

        graphs = config.cuda_graph_config if program.takes_cuda_graphs else None
        captured = buckets(graphs, config.max_batch_size, config.max_num_tokens, max_len) if graphs else []
        usual = self._readout.pooling, self._readout.head
        self.runner = EncoderRunner(hidden_states, program, usual, captured, bool(graphs and graphs.enable_padding))
        self.facts = self._describe(program, max_len)
        self.texts = Texts(tokenizer, self.facts)

    def encode(self, prompts: list[Prompt], wanted: Wanted, options: Options) -> list[EncodeOutput]:
        self.facts.check(wanted)
        sequences = self.texts.for_encoding(prompts, options)
        return encode_outputs(prompts, sequences, self._run_checked(sequences, wanted))

    def score(self, query: str | Sequence[str], documents: str | Sequence[str], options: Options) -> list[float]:
        """A reranker's scores, or an embedding model's cosine similarities."""
        wanted = self.facts.scoring()
        documents = as_texts("documents", documents)
        sequences = self.texts.for_scoring(as_texts("query", query), documents, options)
        return self.facts.scores(self._run_checked(sequences, wanted), len(documents))

    def run(self, sequences: list[Tokens], wanted: Wanted) -> list[Row]:
        """A result for each sequence. It is an array, since a tensor would need torch in a client's process."""
        readout = self._readout
        # An embedding model's later layers apply to any pooling. Other heads make something else of the states.
        embeds = self._source.task is Task.EMBED and not readout.gives_scores
        with_head = wanted.pooling is None or (embeds and wanted.pooling != "none")
        pooling = wanted.pooling or readout.pooling
        head = readout.head if with_head else None
        results = [self.runner.run(batch, pooling, head) for batch in self._batches(sequences)]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        if not results:
            return []
        rows = torch.cat(results)
        if with_head:
            rows = self._finish(rows, wanted)
        if wanted.normalize:
            rows = functional.normalize(rows, dim=-1)
        if pooling == "none":
            return [part.numpy() for part in rows.split([len(sequence.ids) for sequence in sequences])]
        return list(rows.contiguous().numpy())

    def _run_checked(self, sequences: list[Tokens], wanted: Wanted) -> list[Row]:
        rows = self.run(sequences, wanted)
        for row in rows:
            check_finite(row)
        return rows

    def _finish(self, rows: Tensor, wanted: Wanted) -> Tensor:
        if wanted.activation:
            # A sigmoid would hide an overflow, so such a value is left for `check_finite`.
            return self._activated(rows, wanted.activation).where(rows.isfinite(), rows)
        scales = self._readout.normalize and wanted.normalize is None
        if scales:
            rows = functional.normalize(rows, dim=-1)
        rows = rows[:, : self._readout.dimensions]  # sentence-transformers does not scale again after its own cut
        if wanted.dimensions and wanted.dimensions < rows.shape[1]:
            rows = rows[:, : wanted.dimensions]
            return functional.normalize(rows, dim=-1) if scales else rows
        return rows

    def _activated(self, logits: Tensor, activation: str) -> Tensor:
        """Probabilities are those of transformers' text-classification pipeline."""
        config = self._source.model_config
        problem = getattr(config, "problem_type", None)
        if activation == "score":
            return score_activation(self._source.files, config)(logits)
        if problem == "regression":
            return logits
        if problem == "multi_label_classification" or logits.shape[1] == 1:
            return logits.sigmoid()
        return logits.softmax(-1)

    def _describe(self, program: Program, max_len: int) -> EncoderFacts:
        source = self._source
        model_config = source.model_config
        [example] = self.run([DUMMY], Wanted())
        # A language model's hidden states are those that enter its vocabulary projection.
        has_hidden_states = source.task is not Task.GENERATE or bool(program.matches.get("gather_logits"))
        # These two keys are vLLM's way to mark a Matryoshka model.
        listed_sizes = tuple(getattr(model_config, "matryoshka_dimensions", None) or ())
        any_size = getattr(model_config, "is_matryoshka", False) and not listed_sizes
        labels = model_config.id2label if source.task is Task.CLASSIFY else {}
        if self._readout.gives_scores:
            labels = {index: f"LABEL_{index}" for index in range(len(example))}
        return EncoderFacts(
            kind="classify" if self._readout.gives_scores else _KINDS[source.task],
            max_len=max_len,
            vocab_size=source.vocab_size,
            prefix=self._readout.prefix,
            lower_case=self._readout.lower_case,
            hidden_size=model_config.get_text_config().hidden_size if has_hidden_states else None,
            result_size=len(example),
            shorter_sizes=range(1, len(example)) if any_size else tuple(n for n in listed_sizes if n < len(example)),
            labels=tuple(str(labels.get(index, index)) for index in range(len(labels))),
            max_batch_size=self._config.max_batch_size,
            max_num_tokens=self._config.max_num_tokens,
            on_gpu=self._device.type == "cuda",
        )

    def _batches(self, sequences: list[Tokens]) -> Iterator[list[Tokens]]:
        """In order, each within the limits. A sequence is never split, so a very long one runs alone."""
        batch: list[Tokens] = []
        tokens = 0
        for sequence in sequences:
            tokens += len(sequence.ids)
            if batch and (len(batch) == self._config.max_batch_size or tokens > self._config.max_num_tokens):
                yield batch
                batch = []
                tokens = len(sequence.ids)
            batch.append(sequence)
        if batch:
            yield batch
