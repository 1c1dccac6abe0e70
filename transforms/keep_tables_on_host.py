import torch
from pydantic import ByteSize
from torch.fx import Node

from autodeploy.custom_ops.host_table import host_table
from autodeploy.custom_ops.take import embedding_part, take
from autodeploy.transforms.graph import argument, call, constants, is_call, replace, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

_LOOKUPS = torch.ops.aten.embedding.default, embedding_part
_LARGE = ByteSize(8 << 30)


# F.embedding(ids, table)
@transform(after="shard", before="generate_kernels")
def keep_tables_on_host(program: Program, min_size: ByteSize = _LARGE) -> int:
    """A huge table of which each token reads a few rows, such as one of n-grams, leaves the device to the KV cache."""
    constant = constants(program.graph)
    count = 0
    for table in dict.fromkeys(argument(lookup, "weight") for lookup in program.calls(*_LOOKUPS)):
        weight, bounds = _rows_of(table)
        is_only_looked_up = all(is_call(user, *_LOOKUPS) and user not in constant for user in table.users)
        if weight.op == "get_attr" and value(weight).nbytes >= min_size and is_only_looked_up:
            replace(table, call(table.next, host_table, weight, bounds))
            count += 1
    return count


def _rows_of(table: Node) -> tuple[Node, list[int]]:
    """The tensor that the table's rows come from, and their bounds. A rank has only some of them."""
    if is_call(table, take) and argument(table, "dim") == 0:
        return argument(table, "x"), argument(table, "bounds")
    return table, [0, len(value(table))]
