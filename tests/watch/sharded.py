"""Run by torchrun on two ranks, with a folder for the reports."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradlab as gl
from gradlab.frameworks import modules
from tests.compare.torch_faults import Fn


def plain():
    """Its gradient is NaN for a row of zeros."""
    torch.manual_seed(0)
    length = Fn(lambda x: x.square().sum(1).sqrt())
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False), length)


def sharded(way, mesh):
    model = plain()
    if way == "parallel":
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    return model


def train(model, optimizer, rank, factor, device="cpu"):
    for step in range(9):
        x = torch.randn(6, 8, generator=torch.Generator().manual_seed(2 * step + rank)).to(device)
        optimizer.zero_grad()
        model(x * factor if (step, rank) == (5, 1) else x).mean().backward()
        optimizer.step()


def main(folder):
    distributed.init_process_group("gloo")
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    for way, phase, factor in [
        ("fsdp", "forward", 3e38),
        ("fsdp", "backward", 0),
        ("parallel", "backward", 0),
    ]:
        rank = distributed.get_rank() if way == "fsdp" else 1  # tensor parallel ranks share a batch
        model = sharded(way, mesh)
        optimizer = torch.optim.Adam(model.parameters())
        # As if it were heavy, so that its weights wait on disk.
        on_disk = patch.multiple(modules, HEAVY=0, LARGE_WEIGHT=0) if phase == "backward" else nullcontext()
        with (
            on_disk,
            pytest.raises(gl.TrainingFault),
            gl.watch(model, optimizer, folder=folder / f"{way}-{phase}"),
        ):
            train(model, optimizer, rank, factor)
        assert all(it.full_tensor().isfinite().all() for it in model.parameters())

    for way in ("fsdp", "parallel"):
        models = sharded(way, mesh), sharded(way, mesh)
        optimizers = [torch.optim.Adam(it.parameters()) for it in models]
        with gl.watch(models[0], optimizers[0], folder=folder, every=2) as watch:
            train(models[0], optimizers[0], 0, 1)
        train(models[1], optimizers[1], 0, 1)
        assert not watch.findings and torch.equal(*(it[0].weight.full_tensor() for it in models))

        assert gl.compare(sharded(way, mesh), x, "cpu/bfloat16") == gl.compare(plain(), x, "cpu/bfloat16")
        recordings = []
        for model in (sharded(way, mesh), plain()):
            with gl.record(model) as recording:
                model(x).mean().backward()
            recordings.append(recording)
        report = gl.diff(*recordings)
        assert not report.findings and any(step.param_grads for step in report.steps), report.diagnosis
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
