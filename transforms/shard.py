from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def shard(program: Program) -> int:
    return 0
