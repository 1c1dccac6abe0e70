from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def insert_cached_state(program: Program) -> int:
    return 0
