import ctypes
import itertools
import math
import operator

import pytest
import torch

from autodeploy.custom_ops.launch import tensor_map as module

POINTER, INT = ctypes.c_void_p, ctypes.c_int
WIDE, NARROW = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)


def describe_with(monkeypatch, encode, matrix, **options):
    """`encode` gets what the driver's cuTensorMapEncodeTiled would."""
    callback = ctypes.CFUNCTYPE(INT, POINTER, INT, INT, POINTER, WIDE, WIDE, NARROW, NARROW, *[INT] * 4)(encode)
    monkeypatch.setattr(module, "_encode_tiled", lambda: ctypes.cast(callback, ctypes.CFUNCTYPE(INT)))
    monkeypatch.setattr(module, "_encode", module._encode.__wrapped__)
    return module.tensor_map(matrix, 48, **options)


def test_the_driver_gets_sizes_in_bytes_and_an_aligned_result(monkeypatch):
    calls, matrix = [], torch.empty(5, 64, dtype=torch.bfloat16)[:, :40]

    def encode(result, dtype, rank, address, sizes, strides, box, steps, *options):
        calls.append((result, rank, address, sizes[:2], strides[0], box[:2], steps[:2]))
        return 0

    described = ctypes.addressof(describe_with(monkeypatch, encode, matrix))
    assert calls == [(described, 2, matrix.data_ptr(), [80, 5], 128, [128, 48], [1, 1])]
    assert described % 128 == 0


def test_an_interleaved_box_takes_eight_rows_from_each_half_in_turn(monkeypatch):
    matrix, rows = torch.empty(160, 64, dtype=torch.bfloat16), []

    def encode(result, dtype, rank, address, sizes, strides, box, *options):
        assert (rank, sizes[0], math.prod(sizes[1:4]), box[0]) == (4, 128, 160, 128)
        places = itertools.product(*map(range, box[3:0:-1]))  # the last axis is the slowest
        rows.extend(sum(map(operator.mul, place[::-1], strides[:3])) // 128 for place in places)
        return 0

    describe_with(monkeypatch, encode, matrix, interleaved=True)
    assert rows == [start + row for start in (0, 80, 8, 88, 16, 96) for row in range(8)]


def test_a_refusal_is_an_error(monkeypatch):
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        describe_with(monkeypatch, lambda *_: 1, torch.empty(5, 64))
