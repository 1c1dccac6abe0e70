"""An LLM's life: memory that comes back or runs out, and checkpoints that bring code."""

import gc
import json
import shutil

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from autodeploy import LLM, AutoDeployError, ConfigError, RequestError, UnsupportedModelError
from autodeploy.tools.check import check
from tests.helpers import deploy, greedy


def test_ten_llms_leave_nothing_behind(tiny):
    def held():
        with deploy(folder, kv_cache_config={"max_tokens": 65_536}) as llm:
            llm.generate([[5, 6]], greedy(2), use_tqdm=False)
        closed.append(llm)  # closing is enough, though the object lives on
        objects = gc.get_objects()
        process = psutil.Process()
        tensors = sum(issubclass(type(each), torch.Tensor) for each in objects)
        return tensors, process.num_fds(), len(objects), process.memory_info().rss

    folder, closed = tiny("llama", num_hidden_layers=1)[0], []
    _, second, *_, tenth = (held() for _ in range(10))
    tensors, files, objects, resident = (late - early for early, late in zip(second, tenth, strict=True))
    assert tensors <= 0 and files <= 0
    assert objects < 8 * 100
    assert resident < 32 << 20


STAGES = ["model.checkpoint.Checkpoint.read", "runtime.kv_memory.KvMemory.__init__", "runtime.runner.Runner.forward"]
OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(("stage", "error"), list(zip(STAGES, OUT_OF_MEMORY, strict=True)))
def test_running_out_of_memory_at_start_up_names_the_settings(tiny, monkeypatch, stage, error):
    folder, _ = tiny("llama", num_hidden_layers=1)
    monkeypatch.setattr(f"autodeploy.{stage}", raising(error))
    with pytest.raises(ConfigError, match=r"ran out of memory.*free_gpu_memory_fraction"):
        deploy(folder)


def test_running_out_of_memory_in_a_step_fails_that_call_alone(tiny, monkeypatch):
    llm = deploy(tiny("llama", num_hidden_layers=1)[0])
    [expected] = llm.generate([5, 6], greedy(), use_tqdm=False)
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="ran out of memory"):
        patch.setattr("autodeploy.runtime.runner.Runner.forward", raising(OUT_OF_MEMORY[0]))
        llm.generate([5, 6], greedy(), use_tqdm=False)
    assert llm.generate([5, 6], greedy(), use_tqdm=False)[0].outputs == expected.outputs


class Pickled:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


@pytest.fixture
def with_code(tiny, tmp_path):
    """A checkpoint with code wherever transformers looks for some. Running any of it leaves a file called ran."""
    folder = shutil.copytree(tiny("llama", num_hidden_layers=1)[0], tmp_path / "model")
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(code)
    (folder / "own.py").write_text(code)
    torch.save(Pickled(tmp_path / "ran"), folder / "pytorch_model.bin")
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]})
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_known_model_runs_and_is_checked_without_its_code(with_code):
    (with_code / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    llm = LLM(with_code, device="cpu", max_seq_len=64)
    with pytest.raises(RequestError, match="unsafe"):
        llm.chat([{"role": "user", "content": "Hi"}])
    assert check(llm, 8).passed
    assert not (with_code.parent / "ran").exists()


def test_pickled_weights_are_not_read(with_code):
    (with_code / "model.safetensors").unlink()
    with pytest.raises(AutoDeployError, match="Only safetensors"):
        deploy(with_code)
    assert not (with_code.parent / "ran").exists()


def test_an_unknown_model_runs_its_code_only_when_trusted(with_code, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    edit(with_code / "config.json", model_type="own")
    with pytest.raises(UnsupportedModelError, match="trust_remote_code"):
        deploy(with_code)
    assert not (with_code.parent / "ran").exists()
    with pytest.raises(AutoDeployError):  # the code defines no model
        deploy(with_code, trust_remote_code=True)
    assert (with_code.parent / "ran").exists()
