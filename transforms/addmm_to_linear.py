import torch

from autodeploy.transforms.graph import call, constants, is_call, replace, reshape, token_axis, value
from autodeploy.transforms.patterns import Call, Capture, match, only_user
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten

# addmm(bias, x, weight), which is x @ weight + bias
ADDMM = Call(aten.addmm.default, Capture("bias"), Capture("x"), Capture("weight"))


@transform(before=("merge_linears", "fuse_linears"))
def addmm_to_linear(program: Program) -> int:
    """GPT-2's Conv1D is a linear layer with its weight transposed, between two reshapes. Spell it as one."""
    constant = constants(program.graph)
    count = 0
    for node in program.calls(aten.addmm.default):
        if not (found := match(ADDMM, node)):
            continue
        x = found["x"]
        weight = found["weight"]
        bias = found["bias"]
        # A weight that others read too would be held twice.
        if not constant.issuperset([weight, bias]) or not only_user(weight) or token_axis(x) != 0:
            continue
        if value(bias).shape != value(node).shape[1:]:
            continue
        if is_call(x, aten.reshape.default) and value(x.args[0]).shape[-1] == value(x).shape[-1]:
            x = x.args[0]
        weight = call(node, aten.contiguous.default, call(node, aten.t.default, weight))
        linear = call(node, aten.linear.default, x, weight, bias)
        for user in list(node.users):
            if is_call(user, aten.reshape.default):
                replace(user, reshape(user, linear, value(user).shape))
        replace(node, reshape(node, linear, value(node).shape))
        count += 1
    return count
