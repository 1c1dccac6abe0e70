import torch

from autodeploy.custom_ops.quantized.scheme import Parts

_CODE_SIZES = {"int4": 5, "int8": 80, "e2m1": 3, "e4m3": 100}


def random_packed(scheme, *rows, device="cpu"):
    """Every code that is a number occurs, and the scales use all the bits of their dtype."""
    generator = torch.Generator(device).manual_seed(0)
    options = {"generator": generator, "device": device}
    codes = torch.randint(256, (*rows, scheme.field_bytes[0]), dtype=torch.uint8, **options)
    if scheme.code == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0
    size = 1 / _CODE_SIZES[scheme.code] / scheme.columns**0.5
    scales = (0.25 + 2 * torch.rand(*rows, scheme.groups, **options)) * (1 if scheme.row_scale else size)
    scales = scales.to(getattr(torch, scheme.scale_dtype))
    zeros = torch.randint(2**scheme.bits, scales.shape, dtype=torch.uint8, **options) if scheme.zeros else None
    row_scales = (0.5 + torch.rand(*rows, 1, **options)) * size if scheme.row_scale else None
    return Parts(codes, scales, zeros, row_scales).packed()
