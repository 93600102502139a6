"""The watch under Lightning, Hugging Face's Trainer and Accelerate."""

import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gradlab as gl
from tests.watch.loops import (
    batches,
    is_finite,
    rooted,
    zero_at,
)


def test_under_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = rooted()

        def training_step(self, batch, index):
            return self.net(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=tmp_path,
        callbacks=[gl.LightningCallback()],
        **quiet,
    )
    with pytest.raises(gl.TrainingFault) as caught:
        trainer.fit(model := Module(), torch.utils.data.DataLoader(list(batches(9, spoil=zero_at(5))), None))
    assert (caught.value.optimizer_step, caught.value.report.culprit.layer) == (5, "net.1") and is_finite(
        model
    )


@pytest.mark.parametrize("options", [{}, {"torch_compile_backend": "aot_eager"}, {"bf16": True}], ids=str)
def test_under_hugging_faces_trainer_with_lora(options, tmp_path):
    peft = pytest.importorskip("peft")
    torch.compiler.reset()
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_head=2, n_layer=1, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.wte.weight.data[49] = np.inf
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    rows = [torch.randint(49, (8,)) if n != 13 else torch.full((8,), 49) for n in range(32)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        report_to=[],
        disable_tqdm=True,
        train_sampling_strategy="sequential",
        **options,
    )
    data = [{"input_ids": it, "labels": it} for it in rows]
    with pytest.raises(gl.TrainingFault) as caught:
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[gl.TrainerCallback()]).train()
    fault = caught.value
    assert (fault.step, fault.optimizer_step) == (6, 3) and 49 in fault.inputs["input_ids"]
    assert fault.report.culprit.layer.endswith("wte") and fault.path.parent == tmp_path


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_under_accelerate_the_report_names_the_dtype_that_ran(precision, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model := rooted(), torch.optim.Adam(model.parameters()))
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        for x, _ in batches(9, spoil=zero_at(4)):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).mean())
                optimizer.step()
                optimizer.zero_grad()
    accelerate.state.AcceleratorState._reset_state(True)
    fault = caught.value
    assert (fault.step, fault.optimizer_step, fault.report.culprit.layer) == (4, 2, "1") and is_finite(model)
    assert fault.report.on.autocast == {"no": None, "bf16": "bfloat16"}[precision]


def test_lightning_with_validation_and_a_pickled_callback(tmp_path):
    pytest.importorskip("lightning")
    from tests.watch.jobs import fit_with_lightning

    callback = gl.LightningCallback()
    fault = fit_with_lightning(tmp_path, callback)
    assert (fault.optimizer_step, fault.report.culprit.layer) == (5, "net.1") and not callback.watch.findings
    assert pickle.loads(pickle.dumps(callback)).watch is None


def trainer_for(model, folder, *callbacks, validates=True):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps" if validates else "no",
        eval_steps=2,
        num_train_epochs=1,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [torch.randint(49, (8,)) for _ in range(24)]
    data = [
        {"input_ids": row, "labels": row.index_fill(0, torch.arange(n % 6), -100)}
        for n, row in enumerate(rows)
    ]
    return transformers.Trainer(model, arguments, None, data, data[:2], callbacks=list(callbacks))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))


def test_a_healthy_trainer_with_validation_is_quiet(tmp_path):
    trainer_for(llama(), tmp_path, callback := gl.TrainerCallback()).train()
    assert callback.watch.log.updates == 6 and not (callback.watch.findings or callback.watch.log.blind_spots)


def test_qlora_is_quiet_and_its_nan_is_stopped(tmp_path):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    llama().save_pretrained(tmp_path / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=config, device_map="cpu"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1))
    # On the CPU, a validation pass repacks the 4-bit weights, and they pass no gradient from then on.
    trainer_for(model, tmp_path, callback := gl.TrainerCallback(), validates=False).train()
    assert callback.watch.log.updates == 6 and not (callback.watch.findings or callback.watch.log.blind_spots)
    model.get_input_embeddings().weight.data[7] = np.inf
    with pytest.raises(gl.TrainingFault) as caught:
        trainer_for(model, tmp_path, callback, validates=False).train()
    assert caught.value.report.culprit.layer.endswith("embed_tokens")


@pytest.mark.parametrize("where", ["forward", "callback"])
def test_an_interrupted_trainer_leaves_no_watch_behind(where, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, call, other = llama(), nn.Module.__call__, transformers.TrainerCallback()
    if where == "forward":
        model.lm_head.register_forward_hook(interrupt)
    other.on_step_end = interrupt
    with pytest.raises(KeyboardInterrupt):
        trainer_for(model, tmp_path, gl.TrainerCallback(), other).train()
    nn.Linear(1, 1)(torch.ones(1))
    assert nn.Module.__call__ is call
