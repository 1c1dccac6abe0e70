"""Lay out one part of a graph as boxes and arrows."""

from typing import NamedTuple

import graphlay
from torch.fx import Node

from autodeploy.tools.explanation.layers import OUTSIDE, layer_of
from autodeploy.tools.explanation.nodes import is_free, is_ours, op_name, shape, weights
from autodeploy.transforms.graph import constants
from autodeploy.transforms.program import Program

_LAYOUT = {
    "direction": "topbottom",
    "spacing": {"layer_gap": 22, "node_gap": 18, "dummy_gap": 14, "port_gap": 14, "port_stroke_clear": 8, "stub": 8},
}
# These are the widths of a character in the page's two monospace sizes.
_TITLE_WIDTH = 7.3
_DETAIL_WIDTH = 6.1
_LONGEST_DETAIL = 44
_MARGIN = 8


class Label(NamedTuple):
    title: str
    detail: str
    tooltip: str
    style: str


class Box(NamedTuple):
    label: Label
    x: float  # of its centre
    y: float
    width: float
    height: float


class Drawing(NamedTuple):
    view: tuple[float, float, float, float]  # left, top, width, height
    boxes: list[Box]
    arrows: list[str]  # SVG points


class Painter:
    """Draws parts of one program. Views are left out, unless they are `marked`."""

    def __init__(self, program: Program, marked: set[str]) -> None:
        self._layers = layer_of(program.graph)
        self._constant = constants(program.graph)
        self._marked = marked
        self._caches = {*program.caches, *program.tables}

    def touches(self, layer: int) -> bool:
        return any(node.name in self._marked for node, own in self._layers.items() if own == layer)

    def draw(self, layer: int) -> Drawing:
        labels: dict[Node | str, Label] = {}
        edges: dict[tuple[Node | str, Node | str], None] = {}
        for node in [node for node, own in self._layers.items() if own == layer and self._is_shown(node)]:
            labels[node] = self._label(node)
            for source in self._sources(node):
                start = source if self._layers.get(source) == layer else self._port(source, layer)
                if isinstance(start, str):
                    labels[start] = Label(start, "", "", "port")
                edges[start, node] = None
        return _lay_out(labels, list(edges))

    def _is_shown(self, node: Node) -> bool:
        return not is_free(node) or (node.name in self._marked and op_name(node) != "getitem")

    def _sources(self, node: Node) -> list[Node]:
        """What the node reads, seen through views. A step's other inputs show only where nothing else is read."""
        found = []
        for source in node.all_input_nodes:
            if source in self._layers:
                found += [source] if self._is_shown(source) else self._sources(source)
            elif source.op == "placeholder" and (source.target in self._caches or not is_ours(node)):
                found.append(source)
        return found

    def _port(self, source: Node, layer: int) -> str:
        if source.op == "placeholder":
            return str(source.target)
        if layer == OUTSIDE:
            return "from the layers"
        return "shared by all layers" if self._layers[source] == OUTSIDE else f"from layer {self._layers[source]}"

    def _label(self, node: Node) -> Label:
        names = weights(node, self._constant)
        modules = dict.fromkeys(name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2] for name in names)
        detail = " + ".join(modules) or shape(node)
        if window := node.kwargs.get("window"):
            detail = f"window {window}"
        if len(detail) > _LONGEST_DETAIL:
            detail = detail[: _LONGEST_DETAIL - 1] + "\N{HORIZONTAL ELLIPSIS}"
        options = [f"{key}={option}" for key, option in node.kwargs.items()]
        tooltip = "\n".join(filter(None, [node.name, shape(node), *options, *names, node.meta.get("source")]))
        return Label(op_name(node), detail, tooltip, "marked" if node.name in self._marked else "kept")


def _lay_out(labels: dict[Node | str, Label], edges: list[tuple[Node | str, Node | str]]) -> Drawing:
    if not labels:
        return Drawing((0, 0, 0, 0), [], [])
    graph = graphlay.Graph()
    for key, label in labels.items():
        width = 20 + max(_TITLE_WIDTH * len(label.title), _DETAIL_WIDTH * len(label.detail))
        graph.node(key, width=width, height=36 if label.detail else 24)
    for edge in edges:
        graph.edge(*edge)
    layout = graphlay.layout(graph, options=_LAYOUT)
    low = layout.bounds["min"]
    high = layout.bounds["max"]
    view = (
        low["x"] - _MARGIN,
        low["y"] - _MARGIN,
        high["x"] - low["x"] + 2 * _MARGIN,
        high["y"] - low["y"] + 2 * _MARGIN,
    )
    boxes = [
        Box(label, node["center"]["x"], node["center"]["y"], node["size"]["width"], node["size"]["height"])
        for label, node in zip(labels.values(), layout.nodes, strict=True)
    ]
    arrows = [" ".join(f"{point['x']:.1f},{point['y']:.1f}" for point in edge["points"]) for edge in layout.edges]
    return Drawing(view, boxes, arrows)
