"""Turn a torch function into a Program, as tracing would, and run it."""

import torch
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.model.tracing.canonical import canonicalize
from autodeploy.transforms import pipeline
from autodeploy.transforms.graph import TOKENS, value
from autodeploy.transforms.program import Program

CONFIG = load_config("none", None, {})
STAGES = {stage.name: stage for stage in pipeline.stages(CONFIG)}


class SmallGraph:
    """`function(x, ids, w)` takes x of [1, tokens, width], ids of [tokens] below 50, and w of [50, width]."""

    def __init__(self, function, width, dtype=torch.float32):
        self.function = function
        self.weight = torch.randn(50, width, generator=torch.Generator().manual_seed(0)).to(dtype)
        examples = [
            torch.empty(1, TOKENS, width, dtype=dtype, device="meta"),
            torch.empty(TOKENS, dtype=torch.int32, device="meta"),
            self.weight.to("meta"),
        ]
        self.module = make_fx(function, pre_dispatch=True)(*examples)
        graph = self.module.graph
        inputs = graph.find_nodes(op="placeholder")
        for node, example, name in zip(inputs, examples, ("x", "positions", "w"), strict=True):
            node.meta["val"] = example
            node.target = name
        for node in graph.nodes:
            if node.op == "call_function":
                node.meta["val"] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))
        inputs[2].op = "get_attr"
        self.module.w = self.weight
        canonicalize(graph)
        self.program = Program(graph, torch.device("cpu"), dtype, 50, 8, CONFIG.kv_cache_config, dtype)
        self.program.gpu = CARDS["H100"].gpu
        self.program.input("logit_rows", examples[1])

    def transform(self, *names):
        for name in names:
            pipeline.run(STAGES[name], self.program)
        return self.program.matches

    def results(self, tokens, device="cpu"):
        """What the graph gives now, and what the function gives in float32."""
        generator = torch.Generator().manual_seed(tokens)
        x = torch.randn(1, tokens, self.weight.shape[1], generator=generator).to(device, self.weight.dtype)
        ids = torch.randint(50, (tokens,), generator=generator, dtype=torch.int32).to(device)
        self.module.w = self.weight.to(device)
        ours = Interpreter(self.module).run(x, ids, ids, enable_io_processing=False)
        exact = self.function(x.float(), ids, self.module.w.float())
        return [list(each) if isinstance(each, tuple | list) else [each] for each in (ours, exact)]
