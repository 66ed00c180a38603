"""The trainers on two gloo ranks on loopback, against one plain process that sees both ranks' batches."""

import datetime
import os
import socket
import sys
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from kit import BF16, F16, error, flat, weights
from test_trainers import BATCHES, AmpfxAccelerator, AmpfxPrecision, AmpfxTrainer, accelerate, hf, lightning, network

import ampfx

pytestmark = pytest.mark.skipif(not dist.is_available() or sys.platform != "linux", reason="needs gloo on Linux")
ROWS = [{"x": x, "labels": y} for xs, ys in BATCHES for x, y in zip(xs, ys, strict=True)]


def options(dtype):
    return {"dtype": dtype, "scaler": ampfx.Scaler(init_scale=64) if dtype is F16 else None}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def assert_like_one_process(found):
    """Each step takes all the rows, however they were shared out."""
    plain = network()
    before, optimizer = weights(plain), sgd(plain)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(plain(torch.cat([x for x, _ in BATCHES])), torch.cat([y for _, y in BATCHES])).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step()
    assert 0 < error(found - before, weights(plain) - before) < 0.02
    if dist.is_initialized():
        dist.all_gather_object(both := [None, None], found)
        assert torch.equal(*both)


def accelerated(folder, level, dtype, is_sharded=False):
    accelerator = AmpfxAccelerator(level, ampfx_options=options(dtype), cpu=True, gradient_accumulation_steps=2)
    if is_sharded:  # Accelerate offers FSDP2 only on an accelerator, although it runs on a CPU.
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator.state.device_mesh = None
    model = network()
    model, optimizer, loader = accelerator.prepare(model, sgd(model), torch.utils.data.DataLoader(ROWS, 8))
    for _ in range(3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(batch["x"]), batch["labels"]))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                optimizer.zero_grad()
    assert_like_one_process(flat(each.full_tensor() if is_sharded else each for each in model.state_dict().values()))


def sharded_at_o3(folder):
    with pytest.raises(ampfx.AmpfxError, match='Use "O2"'):
        accelerated(folder, "O3", BF16, is_sharded=True)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}


def under_the_trainer(folder, level, dtype):
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "max_steps": 3, "save_steps": 2}
    settings = {"lr_scheduler_type": "constant", "max_grad_norm": 0.2, "ddp_backend": "gloo", "disable_tqdm": True}
    found = []
    for checkpoint in (None, f"{folder}/checkpoint-2"):
        arguments, model = hf.TrainingArguments(folder, use_cpu=True, **sizes, **settings), Classifier()
        given = {"train_dataset": ROWS, "optimizers": (sgd(model), None)}
        AmpfxTrainer(model, arguments, level=level, ampfx_options=options(dtype), **given).train(checkpoint)
        found.append(weights(model))
    assert_like_one_process(found[0])
    assert torch.equal(*found)


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch["x"]), batch["labels"])

    def configure_optimizers(self):
        return sgd(self)


def under_lightning(folder, level, dtype, strategy="ddp"):
    sizes = {"devices": 2, "max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    plugins, module = [AmpfxPrecision(level, **options(dtype))], Lit()
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=strategy, plugins=plugins, default_root_dir=folder, **sizes, **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, 8))
    assert_like_one_process(weights(module))


CASES = {
    "Accelerate with DDP": (accelerated, "O2", F16),
    "Accelerate with FSDP2": (accelerated, "O2", F16, True),
    "Accelerate with FSDP2 at O3": (sharded_at_o3,),
    "the Trainer": (under_the_trainer, "O2", BF16),
    "Lightning": (under_lightning, "O2", F16),
}


def run_all(rank, folder, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update(
        {name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), world_size=2, rank=rank)
    results = {}
    for name, (function, *settings) in CASES.items():
        try:
            function(str(folder / "run"), *settings)
            results[name] = "passed"
        except BaseException:
            results[name] = traceback.format_exc()
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
    torch.save(results, folder / f"rank-{rank}.pt")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@pytest.mark.processes
def test_two_ranks(tmp_path, subtests):
    torch.multiprocessing.spawn(run_all, (tmp_path, free_port()), nprocs=2)
    results = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)]
    for name in CASES:
        with subtests.test(name):
            assert [result[name] for result in results] == ["passed"] * 2, results[0][name]


@pytest.mark.slow
@pytest.mark.processes
def test_lightning_spawns_its_ranks(tmp_path):
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"):
        under_lightning(tmp_path, "O2", F16, "ddp_spawn")


@pytest.mark.parametrize("engine", ["DEEPSPEED", "MEGATRON_LM"])
def test_an_engine_with_its_own_mixed_precision_is_refused(engine):
    accelerator, model = AmpfxAccelerator("O2", cpu=True), network()
    accelerator.state.distributed_type = accelerate.DistributedType(engine)
    try:
        with pytest.raises(ampfx.AmpfxError, match=engine):
            accelerator.prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert model[0].weight.dtype is torch.float32
