"""A whole layer of experts: both products, the activation between them and the weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autodeploy.custom_ops.experts.expert_kernels import PlainMatrices
from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.experts.groups import Groups, mix
from autodeploy.custom_ops.experts.inner import Inner
from autodeploy.custom_ops.experts.product import Matrices, Product
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import dense_weight, obstacle

VECTOR_CHOICES = 16  # A warp for each must fit in a block.
_VECTOR_TOKENS = 4  # More are likely to share experts, whose weights a tile reads only once.

Linear = Callable[[Tensor, Tensor | None], Tensor]  # from rows and a bias to each pair's product


class Layer(NamedTuple):
    """The arguments that follow the matrices, in whatever format those are."""

    choices: Tensor
    weights: Tensor
    activation: str
    gated: bool = True
    shaping: Sequence[float] | None = None
    weighs_inputs: bool = False
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def inner(self) -> Inner:
        return Inner(self.activation, self.gated, self.shaping)

    def reference(self, x: Tensor, up: Linear, down: Linear) -> Tensor:
        mixed_by = self.weights
        if self.weighs_inputs:
            rows = up(x, None)
            rows = rows * self.weights.reshape(-1, 1).to(rows.dtype)
            mixed_by = mixed_by.new_ones(mixed_by.shape)
        else:
            rows = up(x, self.up_bias)
        rows = down(self.inner.reference(rows).to(x.dtype), self.down_bias)
        return references[mix_experts](rows, mixed_by).to(x.dtype)

    def launch(self, x: Tensor, up: Matrices, down: Matrices) -> Tensor:
        self._check(x, up, down)
        choices = self.choices.long().contiguous()
        weights = self.weights.float().contiguous()
        before, after = (weights, None) if self.weighs_inputs else (None, weights)
        up_bias = None if self.up_bias is None else dense_weight(self.up_bias, x.dtype)
        down_bias = None if self.down_bias is None else dense_weight(self.down_bias, x.dtype)

        def second(rows: Tensor) -> Product:
            return Product(down.operand(rows), down, x.dtype, down_bias)

        first = Product(up.operand(x), up, x.dtype, up_bias, self.inner, before)
        tokens, top_k = choices.shape
        if tokens <= _VECTOR_TOKENS and top_k <= VECTOR_CHOICES:
            return down.mix_vectors(second(up.activate_vectors(first, choices)), choices, after)
        groups = Groups(choices, up.shape[0], up.tile_rows(choices.numel()))
        return mix(down.multiply(second(up.multiply(first, groups)), groups), top_k, after)

    def _check(self, x: Tensor, up: Matrices, down: Matrices) -> None:
        experts, hidden, inner = down.shape
        fits = (
            x.shape == (len(self.choices), hidden)
            and up.shape == (experts, inner * (1 + self.gated), hidden)
            and self.weights.shape == self.choices.shape
            and up.takes(x.dtype)
            and down.takes(x.dtype)
            and (self.up_bias is None or (self.up_bias.shape == up.shape[:2] and not self.weighs_inputs))
            and (self.down_bias is None or self.down_bias.shape == down.shape[:2])
        )
        if not fits:
            tensors = x, up.values, down.values, self.choices, self.weights, self.up_bias, self.down_bias
            given = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in tensors if tensor is not None)
            raise ValueError(f"The rows, experts, choices, weights and biases do not fit each other: {given}.")


@op()
def fused_experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    choices: Tensor,
    weights: Tensor,
    activation: str,
    gated: bool = True,
    shaping: Sequence[float] | None = None,
    weighs_inputs: bool = False,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """expert_linear with `up`, an `Inner` activation, expert_linear with `down`, then mix_experts.

    x: [tokens, hidden]
    up: [experts, inner, hidden], with twice the rows if `gated`
    down: [experts, hidden, inner]
    weighs_inputs: whether `weights` multiply what goes into the experts, which then have no `up_bias`, and not what
        comes out
    """
    layer = Layer(choices, weights, activation, gated, shaping, weighs_inputs, up_bias, down_bias)
    return layer.reference(
        x,
        lambda rows, bias: references[expert_linear](rows, up, bias, choices),
        lambda rows, bias: references[expert_linear](rows, down, bias, choices),
    )


@fake(fused_experts)
def _(x: Tensor, *args: object, **keywords: object) -> Tensor:
    return x.new_empty(x.shape)


@cuda(fused_experts)
def _(x: Tensor, up: Tensor, down: Tensor, *args: Any, **keywords: Any) -> Tensor:
    if reason := obstacle(x, x.shape[1]) or obstacle(x, down.shape[2]):
        return torch_path(fused_experts, reason)(x, up, down, *args, **keywords)
    matrices = [PlainMatrices(dense_weight(weight), None) for weight in (up, down)]
    return Layer(*args, **keywords).launch(x, *matrices)
