"""The five training workloads of the benchmark.

Each builder gives (model, loss) with loss(model) running one batch. One step is forward, backward,
clipping to norm 1.0, AdamW and zero_grad.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

Workload = tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]


def mlp() -> Workload:
    hidden = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    x, y = torch.randn(128, 1024), torch.randint(10, (128,))
    return nn.Sequential(*hidden, nn.Linear(1024, 10)), lambda m: F.cross_entropy(m(x), y)


def resnet18() -> Workload:
    x, y = torch.randn(16, 3, 112, 112), torch.randint(10, (16,))
    return torchvision.models.resnet18(num_classes=10), lambda m: F.cross_entropy(m(x), y)


def bert() -> Workload:
    config = hf.BertConfig(num_hidden_layers=6, hidden_size=384, num_attention_heads=12, intermediate_size=1536)
    x, y = torch.randint(8192, (8, 64)), torch.randint(2, (8,))
    return hf.BertForSequenceClassification(config), lambda m: m(input_ids=x, labels=y).loss


def gpt2() -> Workload:
    config = hf.GPT2Config(n_layer=4, n_embd=384, n_head=6, vocab_size=8192, n_positions=128, use_cache=False)
    x = torch.randint(8192, (4, 128))
    return hf.GPT2LMHeadModel(config), lambda m: m(input_ids=x, labels=x).loss


def llama() -> Workload:
    config = hf.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=512,
        num_attention_heads=8,
        intermediate_size=1376,
        vocab_size=8192,
        use_cache=False,
    )
    x = torch.randint(8192, (4, 128))
    return hf.LlamaForCausalLM(config), lambda m: m(input_ids=x, labels=x).loss
