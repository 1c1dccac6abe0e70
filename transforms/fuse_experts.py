from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def fuse_experts(program: Program) -> int:
    return 0
