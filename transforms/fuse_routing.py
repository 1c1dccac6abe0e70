from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def fuse_routing(program: Program) -> int:
    return 0
