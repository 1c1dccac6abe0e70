import pytest
import torch

from autodeploy.custom_ops.experts.top_k import top_k
from tests.custom_ops.fusion_checks import CAPABILITIES, compiling, launching
from tests.transforms.small_graphs import SmallGraph


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (lambda x, ids, w: tuple(x.topk(3)), 1),
        (lambda x, ids, w: tuple(x.topk(3, largest=False)), 0),
        (lambda x, ids, w: tuple(x.topk(33)), 0),
        (lambda x, ids, w: tuple(x.unflatten(2, (8, 8)).topk(3, 2)), 0),
    ],
)
def test_it_takes_only_what_it_covers(function, replaced):
    graph = SmallGraph(function, 64)
    assert graph.transform("replace_top_k")["replace_top_k"] == replaced
    torch.testing.assert_close(*graph.results(5))


@CAPABILITIES
def test_compiles(capability):
    with compiling(capability) as take:
        assert len(take(top_k, torch.empty(3, 100, device="meta"), 4)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "k"), [(3, 3), (100, 6), (1024, 32)])
def test_kernel(dtype, width, k):
    x = torch.randn(2, 9, width + 1, device="cuda").to(dtype)[..., 1:]
    x[0, 0, 1:] = -torch.inf
    x[1, 8] = torch.nan  # A padding token may hold anything, and must still get real places.
    with launching("top_k"):
        values, places = top_k(x, k)
    in_order = x.cpu().sort(descending=True, stable=True)
    torch.testing.assert_close(values.cpu(), in_order.values[..., :k], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(places.cpu(), in_order.indices[..., :k])
