import ctypes

import pytest
import torch

from autodeploy.custom_ops import tensor_map as module

POINTER, INT = ctypes.c_void_p, ctypes.c_int
WIDE, NARROW = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)


def describe_with(monkeypatch, encode, matrix):
    """`encode` gets what the driver's cuTensorMapEncodeTiled would."""
    callback = ctypes.CFUNCTYPE(INT, POINTER, INT, INT, POINTER, WIDE, WIDE, NARROW, NARROW, *[INT] * 4)(encode)
    monkeypatch.setattr(module, "_encode_tiled", lambda: ctypes.cast(callback, ctypes.CFUNCTYPE(INT)))
    monkeypatch.setattr(module, "_encode", module._encode.__wrapped__)
    return module.tensor_map(matrix, 48)


def test_the_driver_gets_sizes_in_bytes_and_an_aligned_result(monkeypatch):
    calls, matrix = [], torch.empty(5, 64, dtype=torch.bfloat16)[:, :40]

    def encode(result, dtype, rank, address, sizes, strides, box, steps, *options):
        calls.append((result, rank, address, sizes[:2], strides[0], box[:2], steps[:2]))
        return 0

    described = ctypes.addressof(describe_with(monkeypatch, encode, matrix))
    assert calls == [(described, 2, matrix.data_ptr(), [80, 5], 128, [128, 48], [1, 1])]
    assert described % 128 == 0


def test_a_refusal_is_an_error(monkeypatch):
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        describe_with(monkeypatch, lambda *_: 1, torch.empty(5, 64))
