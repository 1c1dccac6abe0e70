"""A plugin of transforms: wrong ones, and right ones that look wrong on the way."""

import torch

from autodeploy import transform
from autodeploy.transforms.graph import argument, call, is_call, replace

aten, ops = torch.ops.aten, torch.ops.autodeploy


def attentions(program):
    return program.calls(ops.attention.default, ops.cached_attention.default)


@transform
def wrong_epsilon(program):
    node = program.calls(aten.rsqrt.default)[3].args[0]
    node.update_arg(1, node.args[1] * 10)
    return 1


@transform
def swapped_gate_and_up(program):
    gate, up = (
        next(iter(weight.users))
        for weight in program.graph.find_nodes(op="get_attr")
        if weight.target.endswith(("layers.1.mlp.gate_proj.weight", "layers.1.mlp.up_proj.weight"))
    )
    first, second = gate.args[1], up.args[1]
    gate.update_arg(1, second)
    up.update_arg(1, first)
    return 1


@transform
def window_off_by_one(program):
    node = next(node for node in attentions(program) if argument(node, "window"))
    node.update_kwarg("window", argument(node, "window") - 1)
    return 1


def attend_to_one_less(*args, window, **options):
    return ops.attention.default(*args, window=window - 1, **options)


@transform
def hidden_window_off_by_one(program):
    node = next(node for node in attentions(program) if argument(node, "window"))
    replace(node, call(node, attend_to_one_less, *node.args, **node.kwargs))
    return 1


@transform
def dropped_softcap(program):
    attentions(program)[1].update_kwarg("softcap", 0.0)
    return 1


@transform
def dropped_final_softcap(program):
    [tanh] = program.calls(aten.tanh.default)
    replace(tanh, tanh.args[0])
    return 1


@transform
def dropped_write(program):
    program.graph.erase_node(program.calls(ops.write_kv.default)[1])
    return 1


@transform
def shared_cache(program):
    first, second = (program.input(name) for name in list(program.caches)[::2][:2])
    second.replace_all_uses_with(first)
    return 1


@transform
def ignored_decodes(program):
    node = attentions(program)[0]
    decodes = argument(node, "decodes")
    node.replace_input_with(decodes, call(node, aten.zeros_like.default, decodes))
    return 1


@transform
def not_finite(program):
    node = program.calls(aten.rsqrt.default)[0]
    replace(node, call(node, aten.div.Tensor, node.args[0], 0))
    return 1


@transform
def fixed_token_count(program):
    node = program.calls(aten.rsqrt.default)[0]
    node.update_arg(0, call(node, aten.reshape.default, node.args[0], list(node.meta["val"].shape)))
    return 1


@transform
def move_scale_to_queries(program):
    """Right, though the projection and the rope after it give other values than before."""
    for node in attentions(program):
        projection = node
        while not is_call(projection, aten.linear.default):
            projection = projection.args[0]
        weight = projection.args[1]
        projection.update_arg(1, call(projection, aten.mul.Tensor, weight, 2.0))
        node.update_kwarg("scale", argument(node, "scale") / 2)
    return len(attentions(program))


@transform
def add_nothing_with_plain_fx(program):
    node = program.calls(aten.rsqrt.default)[0]
    with program.graph.inserting_before(node):
        node.update_arg(0, program.graph.call_function(aten.add.Tensor, (node.args[0], 0.0)))
    return 1


@transform
def use_before_definition(program):
    first, second = program.calls(aten.rsqrt.default)[:2]
    first.update_arg(0, second)
    return 1
