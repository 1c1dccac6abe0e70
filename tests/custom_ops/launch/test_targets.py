"""Cards that the installed NVRTC does not know, and cards that are not NVIDIA's."""

import sys
from types import SimpleNamespace

import pytest
import torch

from autodeploy import AutoDeployError
from autodeploy.custom_ops.launch import kernel, nvrtc
from autodeploy.custom_ops.launch.library import cuda_paths, references
from autodeploy.custom_ops.sample import sample
from tests.custom_ops.test_sample import arguments

CUDA_12_6 = nvrtc.Release((12, 6), [70, 75, 80, 86, 87, 89, 90])
CUDA_12_8 = nvrtc.Release((12, 8), [*CUDA_12_6.capabilities, 100, 101, 120])


@pytest.mark.parametrize(
    ("release", "arch", "target"),
    [
        (CUDA_12_8, "sm_90a", "sm_90a"),
        (CUDA_12_8, "sm_103", "sm_100"),
        (CUDA_12_8, "sm_121", "sm_120"),
        (CUDA_12_8, "sm_110", "compute_100"),
        (CUDA_12_6, "sm_120", "compute_90"),
    ],
)
def test_a_newer_card_gets_the_nearest_target_that_runs_on_it(release, arch, target):
    assert release.target(arch) == target


def test_a_card_that_is_too_old_names_the_remedy():
    with pytest.raises(AutoDeployError, match="torch for an earlier CUDA"):
        CUDA_12_8.target("sm_61")


def test_a_card_of_the_future_gets_ptx():
    code = nvrtc.compile_cubin("mix_experts.cu", "sm_990", {"BF16": 1, "TOP_K": 2, "WEIGHT_BYTES": 4})
    assert b".entry mix_experts" in code


def test_a_crash_of_an_old_nvrtc_names_the_torch_build_to_take(monkeypatch, tmp_path):
    def compiled(top_k):
        return nvrtc.compile_cubin("mix_experts.cu", "sm_120", {"BF16": 1, "TOP_K": top_k, "WEIGHT_BYTES": 4})

    monkeypatch.setattr(nvrtc, "installed_release", lambda: CUDA_12_8)
    assert compiled(2).startswith(b"\x7fELF")

    crashing = tmp_path / "python"
    crashing.write_text("#!/bin/sh\nkill -SEGV $$\n")
    crashing.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(crashing))
    with pytest.raises(AutoDeployError, match=r"NVRTC 12\.8 crashed while compiling mix_experts\.cu.*cu130"):
        compiled(3)


def test_rocm_is_not_taken_for_hopper(monkeypatch, caplog):
    properties = SimpleNamespace(major=9, minor=4, multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    gpu = kernel._describe.__wrapped__(0)
    assert "ROCm" in caplog.text

    args = arguments(3, 16, torch.float32, "cpu")
    copies = [arg.clone() for arg in args]
    with kernel.planning_for(gpu), kernel.recording_launches() as launches:
        tokens = cuda_paths[sample](*args)
    assert not launches
    assert tokens.equal(references[sample](*copies)) and all(map(torch.equal, args, copies))
