"""Workloads beyond the five: other kinds of model, and tiny ones."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from workloads import Workload, llama


def _classifies(model: nn.Module, shape: tuple[int, ...], classes: int) -> Workload:
    x, y = torch.randn(shape), torch.randint(classes, shape[:1])
    return model, lambda m: F.cross_entropy(m(x), y)


def _predicts(model: nn.Module, batch: int, length: int) -> Workload:
    x = torch.randint(model.config.vocab_size, (batch, length))
    return model, lambda m: m(input_ids=x, labels=x).loss


def tiny() -> Workload:
    return _classifies(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), (32, 16), 16)


def mobilenet() -> Workload:
    return _classifies(torchvision.models.mobilenet_v2(num_classes=10), (16, 3, 96, 96), 10)


def vit() -> Workload:
    return _classifies(torchvision.models.VisionTransformer(64, 8, 4, 6, 384, 1536, num_classes=10), (8, 3, 64, 64), 10)


def encoder() -> Workload:
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True), 4)
    return _classifies(nn.Sequential(layers, nn.Flatten(), nn.Linear(128 * 256, 10)), (4, 128, 256), 10)


def gptj() -> Workload:
    """Its attention is written out by hand, on operands that its author widens."""
    sizes = {"n_layer": 4, "n_embd": 384, "n_head": 6, "rotary_dim": 32, "vocab_size": 8192}
    return _predicts(hf.GPTJForCausalLM(hf.GPTJConfig(**sizes, use_cache=False)), 4, 128)


def qwen_eager() -> Workload:
    """Attention written out by hand, with grouped keys and a longer sequence."""
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 4096, "head_dim": 32}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "attn_implementation": "eager"}
    return _predicts(hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes, **heads, use_cache=False)), 2, 256)


def masked_bert() -> Workload:
    """Masked-language training with BERT's vocabulary: 15% of the tokens have a label."""
    config = hf.BertConfig(num_hidden_layers=6, hidden_size=384, num_attention_heads=12, intermediate_size=1536)
    x = torch.randint(config.vocab_size, (8, 64))
    y = x.masked_fill(torch.rand(x.shape) >= 0.15, -100)
    return hf.BertForMaskedLM(config), lambda m: m(input_ids=x, labels=y).loss


def _half_padded(model: nn.Module, is_labelled: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Workload:
    """Eight rows of 128 tokens. `is_labelled` takes the places and the lengths."""
    places, lengths = torch.arange(128), torch.tensor([128, 20, 88, 36, 72, 48, 64, 56])[:, None]
    x, mask = torch.randint(model.config.vocab_size, (8, 128)), places < lengths
    y = x.masked_fill(~(mask & is_labelled(places, lengths)), -100)
    return model, lambda m: m(input_ids=x, attention_mask=mask.long(), labels=y).loss


def padded_llama() -> Workload:
    """A third of each row's real tokens is a prompt."""
    return _half_padded(llama()[0], lambda places, lengths: places >= lengths // 3)


def padded_bert() -> Workload:
    return _half_padded(masked_bert()[0], lambda places, lengths: torch.rand(8, 128) < 0.15)


def tiny_wide() -> Workload:
    """The smallest model that has a layer for FP8."""
    return _classifies(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 16)), (24, 1024), 16)
