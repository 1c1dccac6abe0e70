"""What drafters that read the target's hidden states have in common.

Each is a short causal language model of transformers, with a few modules added. Its parts are functions of that model,
which are traced one by one.
"""

import copy
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph
from transformers import PreTrainedModel

from autodeploy.model.calling import is_own_code
from autodeploy.model.task import Task
from autodeploy.model.tracing.trace import trace
from autodeploy.transforms.graph import TOKENS

EMBEDDING = "embedding"  # With LM_HEAD, it names a weight that a drafter may borrow from its target.
LM_HEAD = "lm_head"

_FEATURE_TABLE = "feature_table.weight"


class HeadPart(NamedTuple):
    """`function(tokens, positions, features)`, where each has a batch axis of 1 and features are rows of `width`.

    The function is a method of the head, since the compile cache knows it by its name.
    """

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    width: int
    only_writes: bool = False


class Head(ABC):
    model: PreTrainedModel  # This is the skeleton that holds the drafter's weights.
    taps: list[int]  # Tap i is the input of the target's layer i, and FINAL_HIDDEN the input of its lm_head.
    options: object = None  # This is whatever shapes the parts besides the model's config.

    @abstractmethod
    def parts(self) -> dict[str, HeadPart]: ...

    def rename(self, key: str) -> str | None:
        """The model's name for a key of the drafter's checkpoint, or None for a tensor that drafting does not use."""
        stem = key.removeprefix("model.")
        if stem.startswith(("t2d", "confidence_head.", "verifier_")):
            return None
        is_decoders = stem.startswith(("layers.", "norm.", "embed_tokens."))
        return f"model.{stem}" if is_decoders else stem

    def edit(self, graph: Graph) -> None:  # noqa: B027
        """Change what tracing cannot express."""

    def graph(self, part: HeadPart, device: torch.device) -> tuple[Graph, dict[str, Tensor]]:
        """The part's graph, with `features` as an input, and the tensors that only the graph holds."""

        # The tracer gives a model only tokens and positions. So the features are looked up by token in a table of
        # their own, and that lookup is then replaced by an input.
        def forward(model: PreTrainedModel, input_ids: Tensor, position_ids: Tensor, **_: object) -> SimpleNamespace:
            features = nn.functional.embedding(input_ids, model.feature_table.weight)
            return SimpleNamespace(logits=part.function(input_ids, position_ids, features))

        model = copy.copy(self.model)
        model.__class__ = type("DrafterPart", (type(self.model),), {"forward": forward, "__module__": __name__})
        model.feature_table = weightless_linear(part.width, 1, self.model.dtype)
        try:
            traced = trace(model, Task.GENERATE, long_rope=False, extra_key=self._key(part))
        finally:
            del model.feature_table
        graph = traced.graph(device)
        _features_as_input(graph, part.width, self.model.dtype)
        self.edit(graph)
        return graph, traced.constants

    def _key(self, part: HeadPart) -> str:
        """What the compile cache must know of a part. A checkpoint's own code gets no key, and is traced anew."""
        if is_own_code(self.model):
            return ""
        files = [Path(inspect.getfile(type(self.model))), *sorted(Path(__file__).parent.glob("*.py"))]
        sources = [file.read_text("utf-8") for file in files]
        return json.dumps([part.function.__qualname__, part.width, self.options, sources])


def weightless_linear(inputs: int, outputs: int, dtype: torch.dtype, bias: bool = False) -> nn.Linear:
    """A linear layer whose matrix takes no memory, as those of a skeleton do."""
    linear = nn.Linear(inputs, outputs, bias=False, device="meta")
    linear.weight = nn.Parameter(torch.zeros((), dtype=dtype).expand(outputs, inputs), requires_grad=False)
    if bias:
        linear.bias = nn.Parameter(torch.zeros(outputs, dtype=dtype), requires_grad=False)
    return linear


def norm_like(norm: nn.Module, width: int, eps: float) -> nn.Module:
    [weight] = norm.parameters()
    norm_class: Any = type(norm)
    return norm_class(width, eps=eps).to(weight.dtype).requires_grad_(False)


def give_own_vocabulary(model: PreTrainedModel, size: int) -> None:
    """Let the model score only `size` tokens. The target's id for the i-th is i + d2t[i]."""
    model.lm_head = weightless_linear(model.config.hidden_size, size, model.dtype)
    if size != model.config.vocab_size:
        model.register_buffer("d2t", torch.zeros(size, dtype=torch.int64))


def _features_as_input(graph: Graph, width: int, dtype: torch.dtype) -> None:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        features = graph.placeholder("features")
    features.meta["val"] = torch.empty(TOKENS, width, dtype=dtype, device="meta")
    for table in graph.find_nodes(op="get_attr", target=_FEATURE_TABLE):
        [lookup] = table.users
        with graph.inserting_before(lookup):
            batched = graph.call_function(torch.ops.aten.unsqueeze.default, (features, 0))
        batched.meta = dict(lookup.meta)
        lookup.replace_all_uses_with(batched)
        graph.erase_node(lookup)
        graph.erase_node(table)
