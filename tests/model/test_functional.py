import pytest
import torch
from torch.export import ExportedProgram

from autodeploy.model.functional import functional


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


@pytest.mark.parametrize("function", [private, seen_through_a_view, written_through_a_view, narrower_than_its_operand])
def test_no_write_is_left_and_the_result_is_kept(function, monkeypatch):
    if function is private:
        monkeypatch.delattr(ExportedProgram, "run_decompositions")  # the usual case must not need the slow pass
    module, x = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})(), torch.rand(3, 4)
    program = functional(torch.export.export(module, (x,), strict=False))
    assert not [node for node in program.graph.nodes if getattr(getattr(node.target, "_schema", 0), "is_mutable", 0)]
    torch.testing.assert_close(torch.fx.Interpreter(program.graph_module).run(x)[0], function(x))
