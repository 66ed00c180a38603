"""The seconds that capture adds to a run, in a process that has captured nothing yet.

python benchmarks/start_up.py gpt2        the first step of a workload, at O2
python benchmarks/start_up.py 32          a Llama of that depth: three sequence lengths and an evaluation
python benchmarks/start_up.py trl         SmolLM2-135M with LoRA and checkpointing under TRL's SFTTrainer: training,
                                          evaluation and generate. It needs trl, and downloads the model.

Each stage runs twice, and the figure is the difference.
"""

import sys
import tempfile

import torch
import transformers as hf
from run import find_factory

import ampfx
from ampfx.cli._factory import build
from ampfx.tuning import _variants
from ampfx.tuning._measure import seconds_for


def workload(name):
    sample = build(name, find_factory(name), "cpu")
    return {"first step": _variants.make("O2", sample.model.train(), sample.training_loss, "cpu", torch.bfloat16).step}


def llama(depth):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = hf.LlamaConfig(num_hidden_layers=int(depth), use_cache=False, **sizes)
    model, scaler = ampfx.transform(hf.LlamaForCausalLM(config), "O2")
    optimizer, batches = torch.optim.AdamW(model.parameters()), [torch.randint(256, (2, n)) for n in (16, 24, 40)]

    def train():
        for x in batches:
            scaler.backward(model.train()(x, labels=x).loss)
            scaler.step(optimizer)
            optimizer.zero_grad()

    return {"training": train, "evaluation": torch.no_grad()(lambda: model.eval()(batches[0], labels=batches[0]))}


def sft(_):
    import datasets
    import peft
    import trl

    from ampfx.integrations.transformers import AmpfxTrainer

    class Trainer(AmpfxTrainer, trl.SFTTrainer):
        pass

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = datasets.Dataset.from_dict({"text": ["Half precision saves memory. " * count for count in range(1, 7)]})
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
    options = {"bf16": False, "use_cpu": True, "gradient_checkpointing": True, "save_strategy": "no"}
    trainer = Trainer(
        hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        trl.SFTConfig(tempfile.gettempdir(), report_to=[], disable_tqdm=True, **sizes, **options),
        train_dataset=texts,
        eval_dataset=texts,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    prompt = trainer.processing_class("Half precision", return_tensors="pt")
    return {
        "training": trainer.train,
        "evaluation": trainer.evaluate,
        "generate": lambda: trainer.model.generate(**prompt, max_new_tokens=8, use_cache=True),
    }


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
    stages = (llama if name.isdigit() else sft if name == "trl" else workload)(name)
    lost = {stage: seconds_for(run, "cpu") - seconds_for(run, "cpu") for stage, run in stages.items()}
    print(f"{name}: {sum(lost.values()):.1f} s;", ", ".join(f"{stage} {each:.1f}" for stage, each in lost.items()))
