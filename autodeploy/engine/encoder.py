"""Embeddings, class scores and rerankings: tokenize, batch, run, and put the results back in order."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.configs.schema import Config
from autodeploy.core.outputs import EncodeOutput
from autodeploy.errors import AutoDeployError, RequestError, UnsupportedModelError
from autodeploy.model.readout.readout import POOLINGS, Readout
from autodeploy.model.readout.sentence_pipeline import score_activation
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.runtime.encoder_batch import Tokens, buckets
from autodeploy.runtime.encoder_runner import EncoderRunner
from autodeploy.runtime.network import Network
from autodeploy.text.prompts import Prompt, check_ids, check_text, need_tokenizer, token_ids
from autodeploy.transforms.program import Program

log = logging.getLogger("autodeploy")


class Encoder:
    def __init__(self, source: Source, program: Program, network: Network, tokenizer: Any, config: Config) -> None:
        if any(spec.kind == "recurrent" for spec in program.caches.values()):
            raise UnsupportedModelError("A model with a recurrent state cannot encode. Use it to generate.")
        self._source, self._tokenizer, self._config = source, tokenizer, config
        self._ids = itertools.count()
        # A language model's hidden states are those that enter its vocabulary projection.
        self._has_hidden_states = source.task is not Task.GENERATE or bool(program.matches.get("gather_logits"))
        if source.task is Task.GENERATE:
            shape = -1, *network.hidden_row.shape
            self._readout = Readout("last", lambda rows: network.head(rows.to(program.dtype).view(shape)))
        else:
            self._readout = source.readout()
        stated = self._readout.max_len or getattr(tokenizer, "model_max_length", program.max_seq_len)
        self.max_len = min(program.max_seq_len, config.max_seq_len or stated)

        def hidden_states(inputs: dict[str, Any]) -> Tensor:
            rows = network.body(inputs)
            return rows.flatten(1) if source.task is Task.GENERATE else network.head(rows)

        graphs = config.cuda_graph_config if program.device.type == "cuda" and program.capturable else None
        captured = buckets(graphs, config.max_batch_size, config.max_num_tokens, self.max_len) if graphs else []
        usual = self._readout.pooling, self._readout.head
        self.runner = EncoderRunner(hidden_states, program, usual, captured, bool(graphs and graphs.enable_padding))
        self._device = program.device

    def encode(self, prompts: list[Prompt], pooling: str | None, normalize: bool | None) -> list[EncodeOutput]:
        if pooling not in (None, *POOLINGS):
            raise RequestError(f"pooling must be one of {', '.join(POOLINGS)}, not {brief(pooling)}.")
        if not isinstance(normalize, bool | None):
            raise RequestError(f"normalize must be True, False or None, not {brief(normalize)}.")
        if pooling and not self._has_hidden_states:
            raise RequestError(
                "This model's hidden states are not exposed. Enable gather_logits, or leave out pooling."
            )
        texts = iter(self._tokenize([prompt for prompt in prompts if isinstance(prompt, str)]))
        requests = [next(texts) if isinstance(prompt, str) else self._from_ids(prompt) for prompt in prompts]
        return [
            EncodeOutput(str(next(self._ids)), prompt if isinstance(prompt, str) else None, request.ids, data)
            for prompt, request, data in zip(prompts, requests, self._run(requests, pooling, normalize), strict=True)
        ]

    def score(self, query: str, documents: Sequence[str]) -> tuple[list[float], int]:
        """A reranker's scores or an embedding model's cosine similarities, and the number of tokens they took."""
        texts = [query, *documents] if isinstance(documents, list | tuple) else [None]
        if not all(isinstance(text, str) for text in texts):
            raise RequestError(
                f"score takes a string and a list of strings, not {brief(query)} and {brief(documents)}."
            )
        config = self._source.model_config
        if self._source.task is Task.EMBED:
            requests = self._tokenize([query, *documents])
            wanted, *offered = self._run(requests, None, normalize=True)
            scores = [float(wanted @ embedding) for embedding in offered]
        elif self._source.task is Task.CLASSIFY and config.num_labels == 1:
            requests = self._tokenize([query] * len(documents), list(documents))
            finish = score_activation(self._source.files, config)
            scores = [float(finish(logit)) for logit in self._run(requests, None, None)]
        else:
            raise RequestError("Scoring needs an embedding model or a classifier with one label. Use encode instead.")
        return scores, sum(len(request.ids) for request in requests)

    def _tokenize(self, texts: list[str], pairs: list[str] | None = None) -> list[Tokens]:
        if not texts:
            return []
        tokenizer, readout = need_tokenizer(self._tokenizer, "A text prompt"), self._readout
        for text in texts + (pairs or []):
            check_text(text)
        texts = [readout.prefix + text for text in texts]
        if readout.lower_case:
            texts, pairs = [text.lower() for text in texts], pairs and [text.lower() for text in pairs]
        encoded = tokenizer(
            texts, pairs, truncation="longest_first", max_length=self.max_len, return_attention_mask=False
        )
        ids, types = encoded["input_ids"], encoded.get("token_type_ids") if pairs else None
        if not all(ids):
            raise RequestError("A prompt is empty. Give at least one token.")
        full = [index for index, own in enumerate(ids) if len(own) == self.max_len]
        if cut := sum(len(tokenizer.encode(texts[i], pairs and pairs[i], verbose=False)) > self.max_len for i in full):
            log.warning("%d of %d texts were cut to the model's limit of %d tokens.", cut, len(texts), self.max_len)
        check_ids("The tokenized prompt", [max(map(max, ids))], self._source.vocab_size)
        return list(map(Tokens, ids, types or itertools.repeat(None)))

    def _from_ids(self, prompt: Prompt) -> Tokens:
        ids = token_ids(prompt, self._source.vocab_size)
        if len(ids) > self.max_len:
            raise RequestError(f"The prompt's {len(ids)} tokens exceed the limit of {self.max_len}. Shorten it.")
        return Tokens(ids)

    def _run(self, requests: list[Tokens], pooling: str | None, normalize: bool | None) -> list[Tensor]:
        readout = self._readout
        # An embedding model's later layers apply to any pooling. Other heads make something else of the states.
        whole = pooling is None or (self._source.task is Task.EMBED and pooling != "none")
        batches = list(self._batches(requests))
        results = [
            self.runner.run(batch, pooling or readout.pooling, readout.head if whole else None) for batch in batches
        ]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        if not results:
            return []
        rows = torch.cat(results)
        if not rows.isfinite().all():
            raise AutoDeployError("The model's result is not finite. In float16 that is an overflow: use bfloat16.")
        if whole:  # the pipeline scales before it cuts
            scaled = functional.normalize(rows, dim=-1) if readout.normalize and normalize is None else rows
            rows = scaled[:, : readout.dimensions]
        if normalize:
            rows = functional.normalize(rows, dim=-1)
        return list(rows.split([len(request.ids) for request in requests]) if pooling == "none" else rows.unbind())

    def _batches(self, requests: list[Tokens]) -> Iterator[list[Tokens]]:
        """In order, each within the limits. A request is never split, so a very long one runs alone."""
        batch: list[Tokens] = []
        tokens = 0
        for request in requests:
            tokens += len(request.ids)
            if batch and (len(batch) == self._config.max_batch_size or tokens > self._config.max_num_tokens):
                yield batch
                batch, tokens = [], len(request.ids)
            batch.append(request)
        if batch:
            yield batch
