import pytest
import torch
from torch.export import ExportedProgram

from autodeploy.model.tracing.functional import functional


def private(x):
    values, _ = x.topk(2)
    values /= values.sum(-1, keepdim=True)
    return values


def seen_through_a_view(x):
    doubled = 2 * x
    row = doubled[0]
    doubled += 1
    return row


def written_through_a_view(x):
    doubled = 2 * x
    doubled[0] += 1
    return doubled


def narrower_than_its_operand(x):
    half = (2 * x).half().abs()
    half += x
    return half


def filled_in_slices(x):
    whole = 2 * x
    before = whole + 1
    whole[:, :1].copy_(x[:, 3:])
    between = whole.sin()
    whole[:, 1::2].copy_(x[:1, :2].double())
    return before * between + whole.flip(0)


def filled_behind_a_view(x):
    whole = 2 * x
    row = whole[0]
    whole[:, :2].copy_(x[:, 2:])
    return row


def filled_and_changed(x):
    whole = 2 * x
    part = whole[:, :2].copy_(x[:, 2:])
    whole += 1
    return part


def filled_and_written_through_a_view(x):
    whole = 2 * x
    whole[:, :2].copy_(x[:, 2:])
    whole[0] += 1
    return whole


QUICK = [private, filled_in_slices]
SLOW = [seen_through_a_view, written_through_a_view, narrower_than_its_operand]
SLOW += [filled_behind_a_view, filled_and_changed, filled_and_written_through_a_view]


@pytest.mark.parametrize("function", QUICK + SLOW)
def test_no_write_is_left_and_the_result_is_kept(function, monkeypatch):
    if function in QUICK:
        monkeypatch.delattr(ExportedProgram, "run_decompositions")  # the usual cases must not need the slow pass
    module, x = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})(), torch.rand(3, 4)
    program = functional(torch.export.export(module, (x,), strict=False))
    assert not [node for node in program.graph.nodes if getattr(getattr(node.target, "_schema", 0), "is_mutable", 0)]
    torch.testing.assert_close(torch.fx.Interpreter(program.graph_module).run(x)[0], function(x))
