"""The time of a warm `generate` at O2, over its time under autocast: medians of interleaved rounds.

python benchmarks/decoding.py [layers ...]                       on this machine's GPU, or else its CPU
python tests/null_gpu benchmarks/decoding.py [layers ...]        the host's time alone

The Llama is narrow, so that the host's work counts, as it does when a GPU decodes.
"""

import contextlib
import copy
import sys

import peft
import torch
import transformers as hf

import ampfx
from ampfx.tuning._measure import interleave, quartiles, seconds_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, ROUNDS = 24, 9
host_alone = getattr(sys.modules.get("null_gpu.ops"), "replaying_reads", contextlib.nullcontext)


def llama(depth, *, has_lora):
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=depth, num_key_value_heads=2, **sizes))
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return (peft.get_peft_model(model, adapters) if has_lora else model).to(DEVICE).eval()


def works_of(plain):
    model, prompt = ampfx.transform(copy.deepcopy(plain), "O2", dtype="bf16")[0], torch.ones(4, 16, dtype=torch.int64)
    inputs = {"input_ids": prompt.to(DEVICE), "attention_mask": prompt.to(DEVICE)}
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return {
        "autocast": torch.autocast(DEVICE, torch.bfloat16)(lambda: plain.generate(**inputs, **options)),
        "O2": lambda: model.generate(**inputs, **options),
    }


if __name__ == "__main__":
    for depth in map(int, sys.argv[1:] or (8, 32)):
        for has_lora in (False, True):
            works = works_of(llama(depth, has_lora=has_lora))
            first, second = (seconds_for(works["O2"], DEVICE) for _ in range(2))
            works["autocast"]()
            with host_alone(works) as timed:
                times = interleave(timed, ROUNDS, DEVICE, lambda: None)
            ratio = quartiles([own / peer for own, peer in zip(times["O2"], times["autocast"], strict=True)])["median"]
            token = 1000 * quartiles(times["O2"])["median"] / TOKENS
            name = f"{depth} layers{' with LoRA' * has_lora}"
            print(f"{name}: {ratio:.2f} times autocast's, {token:.1f} ms a token; starts {first:.0f} s, {second:.0f} s")
