from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def fuse_latent_rope(program: Program) -> int:
    return 0
