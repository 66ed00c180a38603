"""Full-size workloads for a GPU, with random weights. Each builder gives (model, loss), as in workloads.py.

Masks and labels come from integer arithmetic, because the null GPU computes no floats while it counts.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from workloads import Workload


def _images(model: nn.Module, batch: int) -> Workload:
    x, y = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return model, lambda m: F.cross_entropy(m(x), y)


def _text(model: nn.Module, batch: int, length: int, labelled: float = 1.0, prompt: float = 0.0) -> Workload:
    x = torch.randint(model.config.vocab_size, (batch, length))
    y = x.masked_fill(torch.arange(x.numel()).view_as(x) * 37 % 100 >= round(100 * labelled), -100)
    y[:, : int(prompt * length)] = -100
    return model, lambda m: m(input_ids=x, labels=y).loss


def _llama(depth: int, width: int, inner: int, key_heads: int) -> nn.Module:
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": inner, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": key_heads}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, use_cache=False))


def gpt2() -> Workload:
    return _text(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), 8, 1024)


def bert() -> Workload:
    """Masked-language training: 15% of the tokens have a label."""
    return _text(hf.BertForMaskedLM(hf.BertConfig()), 32, 512, labelled=0.15)


def llama() -> Workload:
    """Eight blocks of TinyLlama."""
    return _text(_llama(8, 2048, 5632, 4), 2, 2048)


def wide() -> Workload:
    """Two blocks of Llama 3's 8B."""
    return _text(_llama(2, 4096, 14336, 8), 4, 2048)


def sft() -> Workload:
    """The Llama, on 8 rows that are padded to 1,024 tokens: 44% is padding, and a third of the rest a prompt."""
    places, lengths = torch.arange(1024), 128 * torch.arange(1, 9)[:, None]
    x, mask = torch.randint(32000, (8, 1024)), places < lengths
    y = x.masked_fill(~mask | (places < lengths // 3), -100)
    return _llama(8, 2048, 5632, 4), lambda m: m(input_ids=x, attention_mask=mask.long(), labels=y).loss


def lora() -> Workload:
    """Qwen3-0.6B, frozen in bf16, with LoRA of rank 16. The first half of each row is a prompt."""
    import peft

    sizes = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    base = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes, **heads, tie_word_embeddings=True, use_cache=False))
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return _text(peft.get_peft_model(base.bfloat16(), adapters), 4, 1024, prompt=0.5)


def moe() -> Workload:
    sizes = {"num_hidden_layers": 4, "hidden_size": 1024, "moe_intermediate_size": 512, "vocab_size": 32000}
    parts = {"num_experts": 32, "num_experts_per_tok": 4, "num_attention_heads": 16, "num_key_value_heads": 4}
    return _text(hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **parts, use_cache=False)), 8, 1024)


def finetune() -> Workload:
    """BERT-base as a classifier, on 16 padded sentences of up to 128 tokens."""
    x, y = torch.randint(30522, (16, 128)), torch.randint(2, (16,))
    mask = (torch.arange(128) < 8 * torch.arange(1, 17)[:, None]).long()
    return hf.BertForSequenceClassification(hf.BertConfig()), lambda m: m(x, attention_mask=mask, labels=y).loss


def resnet() -> Workload:
    import torchvision

    return _images(torchvision.models.resnet50(), 128)


def vit() -> Workload:
    import timm

    return _images(timm.create_model("vit_base_patch16_224"), 64)
