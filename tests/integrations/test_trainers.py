"""Lightning, Accelerate and the transformers Trainer: accumulation, clipping and resuming, against fp32."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, error, every_mode, grads, over, two_modes_unless_slow, weights
from torch import nn

import ampfx
from ampfx.optim._monitor import AsyncScalar

lightning, accelerate, hf, peft = map(pytest.importorskip, ("lightning", "accelerate", "transformers", "peft"))
from ampfx.integrations.accelerate import AmpfxAccelerator  # noqa: E402
from ampfx.integrations.lightning import AmpfxPrecision  # noqa: E402
from ampfx.integrations.transformers import AmpfxTrainer  # noqa: E402

X = torch.randn(8, 4, 8, generator=torch.Generator().manual_seed(0))
BATCHES = [(x, (x.sum(1) > 0).long()) for x in X]


@pytest.fixture(autouse=True)
def accelerate_starts_afresh():
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))


def options(dtype):
    """In fp16 the scale grows often, so that a resumed run differs unless it is restored."""
    return {"dtype": dtype, "scaler": ampfx.Scaler(init_scale=64, growth_interval=3) if dtype is F16 else None}


def check(run, mode, folder):
    """run(mode, folder, stop, resume) gives the model, its last loss and its scaler."""
    plain, want, _ = run(None, folder / "plain", False, False)
    whole, got, scaler = run(mode, folder / "whole", False, False)
    run(mode, folder / "parts", True, False)
    parts, _, resumed = run(mode, folder / "parts", False, True)
    assert got == pytest.approx(want, rel=0.01)
    assert 0 < error(weights(whole), weights(plain)) < 0.02
    assert torch.equal(weights(parts), weights(whole))
    assert resumed.state_dict() == scaler.state_dict()
    assert (scaler.get_scale() > 64) == (mode[1] is F16)
    assert {param.dtype for param in whole.parameters()} == {torch.float32}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norms = network(), []

    def training_step(self, batch, index):
        self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
        return loss

    def on_after_backward(self):
        self.norms.append(self.net[0].weight.grad.norm().item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)


def lightning_trainer(plugins, package=lightning, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return package.Trainer(accelerator="cpu", plugins=plugins, **quiet, **settings)


@every_mode
def test_lightning(mode, tmp_path):
    def run(mode, folder, stop, resume):
        model, plugin = Lit(), mode and AmpfxPrecision(mode[0], **options(mode[1]))
        trainer = lightning_trainer(
            plugin, max_epochs=1 if stop else 3, accumulate_grad_batches=2, gradient_clip_val=0.2
        )
        trainer.fit(model, torch.utils.data.DataLoader(BATCHES, None), ckpt_path=folder / "last" if resume else None)
        trainer.save_checkpoint(folder / "last")
        assert max(model.norms) < 2, "hooks see true gradients"
        return model, trainer.callback_metrics["loss"].item(), plugin and plugin.scaler

    check(run, mode, tmp_path)


def test_lightning_with_manual_optimization_and_an_overflow():
    class Manual(Lit):
        automatic_optimization = False

        def training_step(self, batch, index):
            (optimizer := self.optimizers()).zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.clip_gradients(optimizer, 0.01, "value")
            optimizer.step()

    plugin = AmpfxPrecision("O2", dtype=F16, keep_fp32=["net.0"], scaler=ampfx.Scaler(init_scale=2**20))
    lightning_trainer(plugin, max_epochs=1).fit(model := Manual(), torch.utils.data.DataLoader(BATCHES, None))
    assert 0 < plugin.scaler.stats()["steps_skipped"] < 8
    assert weights(model).isfinite().all()
    assert [row.dtype for row in ampfx.explain(model.net, X[0]).rows if row.op == "linear"] == ["fp32", "fp16"]


class Sharp(torch.optim.SGD):
    """It needs its closure twice, and has a keyword of its own."""

    def step(self, closure, *, reach):
        params = self.param_groups[0]["params"]
        closure()
        moves = [reach * each.grad for each in params]
        with torch.no_grad():
            torch._foreach_add_(params, moves)
        loss = closure()
        with torch.no_grad():
            torch._foreach_sub_(params, moves)
        super().step()
        return loss


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_either_package_clips_and_passes_on_the_closure_and_keywords_of_step(name):
    package = pytest.importorskip(name)

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, index):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return Sharp(self.parameters(), 0.5)

        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.step(closure=closure, reach=5.0)

    changes = []
    for plugin in (AmpfxPrecision("O2", **options(F16)), None):
        trainer = lightning_trainer(plugin, package, max_epochs=1, gradient_clip_val=0.05)
        trainer.fit(model := Module(), torch.utils.data.DataLoader(BATCHES, None))
        changes.append(weights(model) - weights(network()))
    assert 0 < error(*changes) < 0.01


@pytest.mark.parametrize("name", ["lightning.fabric", "lightning_fabric"])
def test_fabric(name):
    changes, plugin = [], AmpfxPrecision("O2", dtype=F16, scaler=ampfx.Scaler(init_scale=64, growth_interval=3))
    for plugins in ([plugin], None):
        fabric = pytest.importorskip(name).Fabric(accelerator="cpu", plugins=plugins)
        model, optimizer = fabric.setup(model := network(), torch.optim.SGD(model.parameters(), 0.5))
        for x, y in BATCHES:
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(model(x), y))
            fabric.clip_gradients(model, optimizer, max_norm=0.3)
            optimizer.step()
        changes.append(weights(model) - weights(network()))
    assert 0 < error(*changes) < 0.01
    assert plugin.scaler.get_scale() == 256


@every_mode
def test_accelerate(mode, tmp_path):
    def run(mode, folder, stop, resume):
        settings = {"cpu": True, "gradient_accumulation_steps": 2}
        accelerator = (
            AmpfxAccelerator(mode[0], ampfx_options=options(mode[1]), **settings)
            if mode
            else accelerate.Accelerator(**settings)
        )
        optimizer = torch.optim.AdamW((model := network()).parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if resume:
            accelerator.load_state(folder)
        for x, y in BATCHES * (1 if stop else 2 if resume else 3):
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    assert accelerator.clip_grad_norm_(model.parameters(), 0.2) < 3
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(folder)
        return model, loss.item(), accelerator.scaler

    check(run, mode, tmp_path)


def test_checkpoints_pass_between_accelerators_in_both_ways(tmp_path):
    makers = [
        lambda: accelerate.Accelerator(mixed_precision="bf16", cpu=True),
        lambda: AmpfxAccelerator("O1", dtype=F16, cpu=True),
        lambda: accelerate.Accelerator(mixed_precision="bf16", cpu=True),
    ]
    saved = None
    for at, make in enumerate(makers):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = make()
        model, optimizer = accelerator.prepare(model := network(), torch.optim.AdamW(model.parameters()))
        if saved is not None:
            accelerator.load_state(tmp_path / str(at - 1))
            assert torch.equal(weights(model), saved)
        accelerator.backward(model(X[0]).square().mean() / 100)
        optimizer.step()
        accelerator.save_state(tmp_path / str(at))
        saved = weights(model)
    assert {state["step"].item() for state in optimizer.state.values()} == {3}


def test_grad_scaler_kwargs_set_the_scaler_of_an_fp16_run():
    settings = {"cpu": True, "kwargs_handlers": [accelerate.GradScalerKwargs(init_scale=128.0, growth_interval=7)]}
    accelerator = AmpfxAccelerator(dtype=F16, **settings)
    assert (accelerator.scaler.get_scale(), accelerator.scaler.get_growth_interval()) == (128, 7)
    accelerator.backward((model := accelerator.prepare(network()))(X[0]).sum())
    assert torch.equal(model[2].bias.grad, torch.full((2,), 4.0))
    assert AmpfxAccelerator(dtype=BF16, **settings).scaler.get_scale() == 1
    with pytest.raises(ampfx.AmpfxError, match="one scaler"):
        AmpfxAccelerator(**options(F16), **settings)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=32, use_cache=False, initializer_range=0.2))


def hf_trainer(model, mode, folder, **settings):
    ids = torch.randint(32, (16, 6), generator=torch.Generator().manual_seed(0))
    settings = {
        "max_steps": 8,
        "save_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "logging_steps": 8,
        **settings,
    }
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    data = [{"input_ids": row, "labels": row} for row in ids]
    if mode is None:
        return hf.Trainer(model, arguments, train_dataset=data)
    return AmpfxTrainer(model, arguments, train_dataset=data, level=mode[0], **options(mode[1]))


@two_modes_unless_slow
def test_the_transformers_trainer(mode, tmp_path):
    def run(mode, folder, stop, resume):
        if stop:  # The whole run has saved its fourth step.
            return None
        trainer = hf_trainer(language_model(), mode, folder)
        loss = trainer.train(
            resume_from_checkpoint=str(tmp_path / "whole/checkpoint-4") if resume else None
        ).training_loss
        return trainer.model, loss, trainer.accelerator.scaler

    check(run, mode, tmp_path)
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-8")
    assert saved.dtype is torch.float32
    assert not torch.equal(saved.lm_head.weight, saved.lm_head.weight.to(mode[1]).float())


def test_checkpoints_pass_between_trainers_in_both_ways(tmp_path):
    for steps, mode in enumerate([None, ("O1", BF16), None, ("O2", F16), None], 1):
        trainer = hf_trainer(language_model(), mode, tmp_path, max_steps=steps, save_steps=1)
        trainer.train(resume_from_checkpoint=steps > 1)
        assert {state["step"].item() for state in trainer.optimizer.state.values()} == {steps}


@over([("O2", BF16), ("O1", F16)])
def test_lora(mode, tmp_path):
    plain = peft.get_peft_model(
        language_model(), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    model, before = copy.deepcopy(plain), weights(plain)
    want, got = (
        hf_trainer(net, own, tmp_path / str(own)).train().training_loss for net, own in ((plain, None), (model, mode))
    )
    assert got == pytest.approx(want, rel=0.01)
    assert error(weights(model) - before, weights(plain) - before) < 0.05
    loaded = peft.PeftModel.from_pretrained(language_model(), tmp_path / str(mode) / "checkpoint-8")
    assert torch.equal(weights(loaded), weights(model))


def test_a_trainers_own_mixed_precision_and_unknown_options_are_refused(tmp_path):
    with pytest.raises(ampfx.AmpfxError, match="bf16=False"):
        hf_trainer(language_model(), ("O1", BF16), tmp_path, bf16=True)
    with pytest.raises(ampfx.AmpfxError, match="'keep_fp32'"):
        AmpfxPrecision(keep_fp=["a"])


def with_an_overflow(model, at):
    """One step's gradients are not finite."""
    backwards = iter(range(100))
    next(model.parameters()).register_hook(lambda grad: grad * (torch.inf if next(backwards) == at else 1))
    return model


def by_accelerate(folder):
    accelerator = AmpfxAccelerator("O2", cpu=True, dtype=BF16)
    optimizer = torch.optim.AdamW((model := with_an_overflow(network(), 2)).parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for x, y in BATCHES[:5]:
        accelerator.backward(F.cross_entropy(model(x), y))
        if accelerator.clip_grad_norm_(model.parameters(), 0.01).isfinite():
            assert grads(model).norm() == pytest.approx(0.01, rel=1e-4)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert scheduler.state_dict()["last_epoch"] == 4
    return model, accelerator.scaler


def by_the_trainer(folder):
    trainer = hf_trainer(with_an_overflow(language_model(), 3), ("O2", BF16), folder, logging_steps=1, max_steps=5)
    trainer.train()
    assert trainer.lr_scheduler.last_epoch == 4
    assert 0.5 < trainer.state.log_history[0]["grad_norm"] < 10
    return trainer.model, trainer.accelerator.scaler


def by_lightning(folder):
    trainer = lightning_trainer(plugin := AmpfxPrecision("O2", dtype=BF16), max_steps=5, gradient_clip_val=0.01)
    trainer.fit(model := with_an_overflow(Lit(), 2), torch.utils.data.DataLoader(BATCHES, None))
    return model, plugin.scaler


@pytest.mark.parametrize("train", [by_accelerate, by_the_trainer, by_lightning])
def test_the_step_and_its_clipping_are_ampfxs_and_a_skip_may_be_known_late(train, tmp_path):
    def poll(self, *, wait=False):
        return self._host.item() if wait else None

    with mock.patch("torch._foreach_norm", None):
        at_once, scaler = train(tmp_path)
    assert (scaler._general_paths(), scaler.stats()["steps_skipped"]) == ([], 1)
    with mock.patch.object(AsyncScalar, "poll", poll):
        assert torch.equal(weights(train(tmp_path)[0]), weights(at_once))


def test_a_callback_before_the_step_sees_clipped_gradients(tmp_path):
    class Reader(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            norms.append(grads(model).norm().item())

    trainer, norms = hf_trainer(language_model(), ("O2", BF16), tmp_path, max_steps=2), []
    trainer.add_callback(Reader())
    trainer.train()
    assert norms == pytest.approx([0.5, 0.5], rel=1e-3)
