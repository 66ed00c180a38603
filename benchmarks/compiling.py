"""What compiling by block saves and costs, for a Llama at O2 under Inductor, with empty caches.

python benchmarks/compiling.py [layers]
python tests/null_gpu --no-numbers benchmarks/compiling.py [layers]        the host's time alone

`fullgraph=True` compiles the model whole. The peer is compiled autocast.
"""

import copy
import os
import sys
import tempfile

os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()

import torch
import transformers as hf

import ampfx
from ampfx.tuning._measure import interleave, quartiles, seconds_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def step_of(model, *, has_autocast=False):
    ids = torch.ones(4, 128, dtype=torch.int64, device=DEVICE)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=has_autocast):
            loss = model(ids, labels=ids).loss
        loss.backward()
        model.zero_grad()

    return step


if __name__ == "__main__":
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    config = hf.LlamaConfig(num_hidden_layers=int((*sys.argv, 16)[1]), use_cache=False, **sizes)
    plain = hf.LlamaForCausalLM(config).to(DEVICE)
    ours = [ampfx.transform(copy.deepcopy(plain), "O2", dtype="bf16")[0] for _ in range(2)]
    steps = {
        "by block": step_of(torch.compile(ours[0])),
        "whole": step_of(torch.compile(ours[1], fullgraph=True)),
        "autocast": step_of(torch.compile(plain), has_autocast=True),
    }
    first = {name: seconds_for(step, DEVICE) for name, step in steps.items()}
    times = interleave(steps, 41, DEVICE, lambda: None)
    for name in steps:
        ratio = quartiles([own / peer for own, peer in zip(times[name], times["autocast"], strict=True)])["median"]
        print(f"{name}: the first step took {first[name]:.0f} s; a warm one takes {ratio:.2f} times autocast's")
