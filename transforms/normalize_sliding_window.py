from autodeploy.core.cache_spec import FULL_ATTENTION
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.transforms.graph import argument
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform(before=("insert_cached_attention", "group_kv_pools"))
def normalize_sliding_window(program: Program) -> int:
    """A window that no sequence can outgrow is full attention, and may share its pool."""
    nodes = [node for node in program.calls(attention) if argument(node, "window") >= program.max_seq_len]
    for node in nodes:
        node.update_kwarg("window", FULL_ATTENTION)
        if argument(node, "chunk") >= program.max_seq_len:
            node.update_kwarg("chunk", 0)
    return len(nodes)
