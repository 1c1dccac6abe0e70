"""How ranks start and end, through the real commands."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from autodeploy import ConfigError
from autodeploy.configs.layers import load_config
from autodeploy.engine.distributed import torchrun
from autodeploy.engine.distributed.placement import Placement, local_placements
from tests.helpers import random_tokens, reference_logits
from tests.server.running import ROOT, eventually, serving

PROMPT = random_tokens(9)


def gone(process):
    """An orphan stays a zombie where the first process reaps none, as in many containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_keeps_its_ranks_on_loopback_and_ends_when_one_dies(tiny, tmp_path):
    folder, model = tiny("llama")
    with serving(tmp_path, folder, "--world-size=2", "--max-seq-len=64", "--skip-tokenizer-init") as server:
        [choice] = server.complete(PROMPT, max_tokens=1, logprobs=0).choices
        expected = reference_logits(model, PROMPT)[-1].log_softmax(-1).max().item()
        assert choice.logprobs.token_logprobs == pytest.approx([expected], abs=1e-3)

        [engine] = psutil.Process(server.process.pid).children()
        ranks = sorted(engine.children(), key=psutil.Process.create_time)
        addresses = {socket.laddr.ip for rank in ranks for socket in rank.net_connections()}
        assert (len(ranks), addresses - {"::ffff:127.0.0.1"}) == (2, {"127.0.0.1"})

        ranks[0].kill()
        assert server.process.wait() == 1
        assert "process ended with status -9" in server.log.read_text()
        assert all(map(gone, [engine, *ranks]))


def test_no_rank_outlives_a_parent_that_is_killed():
    script = (
        "from autodeploy.engine.distributed.ranks import Ranks, Placement; "
        "ranks = Ranks([Placement(rank, 2, 'cpu', 'gloo', False) for rank in range(2)]); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        it.stdout.readline()
        ranks = psutil.Process(it.pid).children()
        eventually(lambda: all(len(rank.net_connections()) > 3 for rank in ranks))  # they have met
        it.send_signal(signal.SIGKILL)
    assert len(ranks) == 2
    eventually(lambda: all(map(gone, ranks)))


def test_torchrun_runs_the_program_on_rank_0_and_all_ranks_exit_cleanly(tiny, tmp_path):
    folder, model = tiny("llama")
    (script := tmp_path / "script.py").write_text(
        "from autodeploy import LLM, SamplingParams\n"
        f"llm = LLM({str(folder)!r}, world_size=2, device='cpu', max_seq_len=64, skip_tokenizer_init=True)\n"
        f"print(llm.generate([{PROMPT}], SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].token_ids)\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    run = subprocess.run([*launcher, "--nproc-per-node=2", script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout == f"[{reference_logits(model, PROMPT)[-1].argmax()}]\n"


@pytest.fixture
def config(tmp_path):
    return lambda **settings: load_config(str(tmp_path), None, settings)


def test_ranks_take_gpus_in_a_row(config, monkeypatch):
    for name, answer in {"is_available": True, "device_count": 4, "current_device": 0}.items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda answer=answer: answer)
    assert local_placements(config(world_size=2, device="cuda:2")) == [
        Placement(i, 2, f"cuda:{2 + i}", "nccl", False) for i in (0, 1)
    ]
    with pytest.raises(ConfigError, match="8 ranks need a GPU each from cuda:0 on, but torch sees 4"):
        local_placements(config(world_size=8))

    second_machine = {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": 8, "RANK": 5, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 1}
    for name, setting in second_machine.items():
        monkeypatch.setenv(name, str(setting))
    assert local_placements(config(world_size=8)) == [Placement(5, 8, "cuda:1", "nccl", True)]
    with pytest.raises(ConfigError, match="world_size is 4, but torchrun has started 8"):
        local_placements(config(world_size=4))


def test_a_torchrun_job_has_one_split_model(config, monkeypatch):
    for name, setting in {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, setting)
    monkeypatch.setattr(torchrun, "_claimed", False)
    torchrun.claim(config(world_size=2))
    torchrun.claim(config(world_size=1))
    with pytest.raises(ConfigError, match="a job of its own"):
        torchrun.claim(config(world_size=2))
