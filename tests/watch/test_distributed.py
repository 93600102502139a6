"""The watch in jobs of several processes."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab as gl
from tests.watch.loops import (
    batches,
    rooted,
    train,
    zero_at,
)

RANK = """
import sys, torch, gradlab as gl
import torch.nn as nn, torch.nn.functional as F
from tests.watch.loops import *
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
layers = nn.Linear(8, 8), naive_softplus(), nn.Linear(8, 3)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
with gl.watch(model, optimizer, folder=sys.argv[1]):
    for x, y in batches(9, spoil=at_step(5, 1e4) if rank else None):
        optimizer.zero_grad()
        with model.no_sync():
            for _ in range(rank):
                F.cross_entropy(model(x), y).backward()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""


def torchrun(script, folder, *arguments, ranks=2, before=()):
    (path := folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", *before, path, folder, *arguments]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), os.getenv("PYTHONPATH", "")])
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def test_under_torchrun_the_report_is_written_before_any_rank_exits(tmp_path):
    done = torchrun(RANK, tmp_path)
    [path] = tmp_path.glob("*.gradlab")
    assert done.returncode and path.name.endswith("-rank1.gradlab") and gl.load(path).culprit.layer == "1"


needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP does not run on the CPU")


@needs_fsdp
def test_sharded_models_are_watched_compared_and_recorded(tmp_path):
    done = torchrun(Path(__file__).with_name("sharded.py").read_text(), tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    culprits = {
        it.relative_to(tmp_path).as_posix(): gl.load(it).culprit for it in tmp_path.glob("*/*.gradlab")
    }
    assert {name: (it.layer, it.phase) for name, it in culprits.items()} == {
        "fsdp-forward/gradlab-step5-rank1.gradlab": ("0", "forward"),
        "fsdp-backward/gradlab-step5-rank1.gradlab": ("3", "backward"),
        "parallel-backward/gradlab-step5-rank0.gradlab": ("3", "backward"),
    }


ALONE = """
import sys, pytest, torch, gradlab as gl
from tests.watch.sharded import *
folder, device = Path(sys.argv[1]), sys.argv[2]
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (1,))
for way in ("ddp", "fsdp", "parallel"):
    model = nn.parallel.DistributedDataParallel(plain().to(device)) if way == "ddp" else sharded(way, mesh)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(gl.TrainingFault), gl.watch(model, optimizer, folder=folder / way):
        train(model, optimizer, 1, 0, device)
distributed.destroy_process_group()
"""


@needs_fsdp
def test_one_rank_with_the_devices_own_collectives(device, tmp_path):
    done = torchrun(ALONE, tmp_path, device, ranks=1)
    assert done.returncode == 0, done.stderr[-4000:]
    reports = [gl.load(it) for it in tmp_path.glob("*/*.gradlab")]
    assert [(it.on.device, it.culprit.layer) for it in reports] == [(device, "3")] * 3


def job(name, folder, *arguments, ranks=2):
    script = f"import sys\nfrom tests.watch import jobs\njobs.{name}(*sys.argv[1:])"
    done = torchrun(script, folder, *arguments, ranks=ranks)
    assert done.returncode == 0, done.stderr[-4000:]
    return {path.name: gl.load(path).culprit.layer for path in folder.glob("*.gradlab")}


def test_replicas_that_drift_apart(tmp_path):
    assert job("replicas", tmp_path) == {}


@needs_fsdp
def test_fsdp1(tmp_path, device):
    ranks = 2 if device == "cpu" else 1
    assert list(job("fsdp1", tmp_path, device, ranks=ranks).values()) == ["3", "3"]


@pytest.mark.gpu
def test_fsdp2_with_its_weights_on_the_host(tmp_path):
    assert list(job("offloaded", tmp_path, ranks=1).values()) == ["3"]


def test_lightning_under_ddp(tmp_path):
    pytest.importorskip("lightning")
    assert job("lightning_ddp", tmp_path) == {"gradlab-step5-rank0.gradlab": "net.1"}


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("stage", ["0", "2"])
def test_deepspeed(stage, tmp_path):
    assert job("deepspeed", tmp_path, stage) == ({"gradlab-step5-rank1.gradlab": "3"} if stage == "0" else {})


def test_data_parallel(tmp_path, device):
    model = nn.DataParallel(rooted().to(device), [0, 0] if device != "cpu" else None)
    if device == "cpu" and model.device_ids:
        pytest.skip("it moves the model to the GPU")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path) as watch:
        train(model, optimizer, batches(9, device, zero_at(5)), lambda output, _: output.mean())
    assert (caught.value.step, caught.value.report.culprit.layer, watch.findings) == (5, "1", [])


def test_the_command_under_torchrun(tmp_path):
    script = RANK.replace("with gl.watch(model, optimizer, folder=sys.argv[1]):", "if True:")
    done = torchrun(script, tmp_path, before=["-m", "gradlab", "run", "--folder", tmp_path])
    assert done.returncode and gl.load(next(tmp_path.glob("*step*-rank1.gradlab"))).culprit.layer == "1"
