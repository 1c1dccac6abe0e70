from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def fuse_recurrent(program: Program) -> int:
    return 0
