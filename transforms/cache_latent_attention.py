from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def cache_latent_attention(program: Program) -> int:
    return 0
