import weakref

import torch
from torch.fx import Graph

from autodeploy.model.load import load


def test_constants_are_folded_and_their_sources_let_go():
    graph = Graph()
    result = graph.placeholder("x")
    for layer in range(3):
        parts = [graph.get_attr(f"{layer}{name}") for name in "qkv"]
        merged = graph.call_function(torch.ops.aten.cat.default, (parts,))
        result = graph.call_function(torch.ops.aten.add.Tensor, (result, merged))
    graph.output(result)
    sources, most_alive = [], 0

    def read(name):
        nonlocal most_alive
        tensor = torch.tensor([float("qkv".index(name[1]))])
        sources.append(weakref.ref(tensor))
        most_alive = max(most_alive, sum(source() is not None for source in sources))
        return tensor

    module = load(graph, read)
    assert (len(sources), most_alive) == (9, 3)
    assert not any(source() is not None for source in sources)
    assert "cat" not in [getattr(node.target, "_opname", None) for node in module.graph.nodes]
    assert module(torch.ones(3)).tolist() == [1, 4, 7]


def test_freed_device_memory_is_given_back_before_each_weight_is_made(monkeypatch):
    graph, events = Graph(), []

    def joined(*parts):
        events.append("join")
        return torch.cat(parts)

    def read(name):
        events.append(name)
        weakref.finalize(tensor := torch.ones(1), events.append, f"free {name}")
        return tensor

    x, merged = graph.placeholder("x"), graph.call_function(joined, (graph.get_attr("a"),))
    graph.output(graph.call_function(torch.ops.aten.addcmul.default, (x, merged, graph.get_attr("b"))))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty"))
    module = load(graph, read)
    assert events == ["empty", "a", "empty", "join", "free a", "empty", "b"]
    assert module(torch.ones(1)).tolist() == [2]
