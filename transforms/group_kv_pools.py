from autodeploy.core.cache_spec import CacheSpec
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform(after=("insert_cached_attention", "insert_cached_state"))
def group_kv_pools(program: Program) -> int:
    """Layers whose caches are alike share one block table, and so one pool. Gives the number of pools."""
    first_table: dict[CacheSpec, str] = {}
    for table, caches in list(program.tables.items()):
        shared = first_table.setdefault(program.caches[caches[0]], table)
        if shared != table:
            program.tables[shared] += program.tables.pop(table)
            redundant = program.input(table)
            redundant.replace_all_uses_with(program.input(shared))
            program.graph.erase_node(redundant)
    return len(program.tables)
