from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform
def quantize_fp8(program: Program) -> int:
    return 0
