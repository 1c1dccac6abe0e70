import logging

import torch
from torch.fx import Node

from autodeploy.custom_ops.collectives import all_gather, all_reduce, broadcast
from autodeploy.custom_ops.experts.experts import mix_experts
from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.custom_ops.recurrent.causal_conv import causal_conv
from autodeploy.custom_ops.recurrent.scan import scan
from autodeploy.custom_ops.take import take
from autodeploy.transforms.graph import call, is_call, value
from autodeploy.transforms.patterns import only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program
from autodeploy.transforms.shard.layers import Layers
from autodeploy.transforms.shard.splitter import Splitter

aten = torch.ops.aten
log = logging.getLogger("autodeploy")

_NOTABLE_SHARE = 0.1  # of the weights, if every rank holds that much whole


@transform(before=("cache_latent_attention", "insert_cached_attention", "insert_cached_state", "gather_logits"))
def shard(program: Program) -> int:
    """Keep only this rank's part of the model. Gives the number of collectives.

    The layer that ends a block is split by rows. The part of its input that it then reads decides, node by node, the
    heads, the columns and the slices of weights that lead to it.
    """
    if not program.rank:
        return 0
    layers = Layers(program, program.rank)
    layers.check_sizes()
    split = Splitter(program.graph, program.rank.number, layers.joined).run()
    program.graph.eliminate_dead_code()
    differing = split | {node.all_input_nodes[0] for node in program.calls(all_reduce)}
    for node in program.calls(all_reduce):
        _delay(node, differing)
    _share_tokens(program)
    _give_notices(program, split)
    return len(program.calls(all_reduce, all_gather, broadcast))


def _delay(total: Node, differing: set[Node]) -> None:
    """Move a sum past what is linear in it. Experts then send one row a token, and join their shared expert's sum.

    `differing` holds the nodes whose values differ between the ranks.
    """
    while (user := only_user(total)) and user not in differing and user.args.count(total) == 1:
        others = [source for source in user.all_input_nodes if source is not total]
        if is_call(user, aten.add.Tensor) and others and is_call(others[0], all_reduce) and only_user(others[0]):
            user.replace_input_with(others[0], others[0].all_input_nodes[0])
            total.graph.erase_node(others[0])
        elif not is_call(user, aten.reshape.default, aten.mul.Tensor, mix_experts):
            return
        user.replace_input_with(total, total.all_input_nodes[0])
        user.replace_all_uses_with(total)
        user.append(total)
        differing.add(user)
        total.args = (user,)
        total.meta["val"] = value(user)


def _share_tokens(program: Program) -> None:
    """Every rank samples, but only rank 0's tokens reach the caller. So they are the ones that all must go on from."""
    tokens = program.input("tokens")
    shared = call(min(tokens.users), broadcast, tokens)
    tokens.replace_all_uses_with(shared, delete_user_cb=lambda user: user is not shared)


def _is_cut(weight: Node) -> bool:
    return all(is_call(user, take) or (is_call(user, dequantize) and _is_cut(user)) for user in weight.users)


def _give_notices(program: Program, split: set[Node]) -> None:
    whole = [node for node in program.calls(causal_conv, scan) if node not in split]
    if not all(is_call(only_user(node), all_gather) for node in whole):
        log.warning("Some recurrent ops cannot be split, so every rank runs them and holds their state.")
    sizes = {node: value(node).nbytes for node in program.graph.find_nodes(op="get_attr")}
    whole = [node for node in sizes if not _is_cut(node)]
    if (share := sum(sizes[node] for node in whole) / sum(sizes.values())) > _NOTABLE_SHARE:
        largest = max(whole, key=sizes.__getitem__).target
        log.warning("%.0f%% of the weights, such as %s, are not split: every rank holds them.", 100 * share, largest)
