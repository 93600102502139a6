"""What each rank of a distributed test runs."""

import warnings

import pytest
import torch
from torch import distributed, nn

import gradlab as gl
from tests.ranks import leaves_its_group
from tests.watch.loops import batches, is_finite, rooted, zero_at
from tests.watch.sharded import plain, train


@leaves_its_group
def replicas(folder):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for way, causes in {"wrapper": [], "inner": ["replica_drift"], "expert": []}.items():
        model = plain()
        if way == "expert":
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                model, ["2.weight"]
            )
        wrapper, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())
        with warnings.catch_warnings(action="ignore"), gl.watch(wrapper, optimizer, folder=folder) as watch:
            train(model if way == "inner" else wrapper, optimizer, rank, 1)
        assert [finding.cause for finding in watch.findings] == causes, watch.findings
        assert all("ranks" in f.evidence and "`0.weight`" in f.evidence for f in watch.findings)


@leaves_its_group
def fsdp1(folder, device):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    rank = distributed.get_rank() if distributed.get_world_size() > 1 else 1
    for policy in (None, ModuleWrapPolicy([nn.Linear])):
        model = FullyShardedDataParallel(
            plain(),
            auto_wrap_policy=policy,
            use_orig_params=bool(policy),
            device_id=torch.device(device, 0 if device != "cpu" else None),
        )
        optimizer = torch.optim.Adam(model.parameters())
        with pytest.raises(gl.TrainingFault), gl.watch(model, optimizer, folder=folder) as watch:
            train(model, optimizer, rank, 0, device)
        assert all(weight.isfinite().all() for weight in model.parameters())
        assert watch.pulses[0].norm > 0 and not (watch.findings or watch.log.blind_spots)


@leaves_its_group
def offloaded(folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    distributed.init_process_group("nccl")
    model = fully_shard(plain(), offload_policy=CPUOffloadPolicy())
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(gl.TrainingFault), gl.watch(model, optimizer, folder=folder):
        train(model, optimizer, 1, 0, "cuda")


def fit_with_lightning(folder, callback, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = rooted()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, index):
            self.log("loss", loss := self.net(batch[0]).mean())
            return loss

        def validation_step(self, batch, index):
            self(batch[0])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        val_check_interval=2,
        use_distributed_sampler=False,
        default_root_dir=folder,
        callbacks=[callback],
        **options,
    )
    data = [list(batches(9, spoil=zero_at(5))), list(batches(2))]
    with pytest.raises(gl.TrainingFault) as caught:
        trainer.fit(model := Module(), *(torch.utils.data.DataLoader(rows, None) for rows in data))
    assert is_finite(model)
    return caught.value


def lightning_ddp(folder):
    fit_with_lightning(folder, gl.LightningCallback(), strategy="ddp", devices=2)


def deepspeed(folder, stage):
    import deepspeed

    deepspeed.init_distributed("gloo")
    model = plain()
    config = {"train_micro_batch_size_per_gpu": 6, "zero_optimization": {"stage": int(stage)}}
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
    )
    # ZeRO skips a step that is not finite by itself.
    stopping = pytest.raises(gl.TrainingFault) if stage == "0" else warnings.catch_warnings(action="default")
    with stopping, gl.watch(engine, optimizer, folder=folder) as watch:
        for step in range(9):
            x = torch.randn(6, 8) * ((step, distributed.get_rank()) != (5, 1))
            engine.backward(engine(x).mean())
            engine.step()
    assert is_finite(model) and not (watch.findings or watch.log.blind_spots), watch.findings
    assert watch.log.updates == (5 if stage == "0" else 8)
