"""Find out why flan-t5-small gives NaN in fp16, repair it, and fine-tune it.

python examples/repair_flan_t5.py [--html diagnosis.html]
"""

from __future__ import annotations

import argparse
import copy
from typing import Any, NamedTuple

import torch
import transformers

import ampfx

MODEL = "google/flan-t5-small"
SAMPLE = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("Answer the question: what is the capital of France?", "Paris"),
]
OTHERS = [
    ("translate English to French: We are going to the market tomorrow.", "Nous allons au marché demain."),
    ("summarize: It rained all week, the river rose, and the town closed its bridge.", "Rain closed the bridge."),
    ("Is this review positive or negative? The film was long and dull.", "negative"),
    ("Answer the question: how many legs does a spider have?", "eight"),
]


class Result(NamedTuple):
    keep_fp32: list[str]
    fp32_loss: float
    repaired_loss: float
    half_share: float
    tuned_loss: float


def batch_of(pairs: list[tuple[str, str]], tokenizer: Any, device: str) -> dict[str, torch.Tensor]:
    prompts, answers = map(list, zip(*pairs, strict=True))
    batch = tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt").to(device)
    return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] == tokenizer.pad_token_id, -100)}


def share_in_half(plain: torch.nn.Module, plan: Any, batch: dict[str, torch.Tensor]) -> float:
    """Of the multiplications in linear layers, which are nearly all of T5's."""
    work: dict[str, int] = {}
    hooks = [
        layer.register_forward_hook(
            lambda layer, _, out, name=name: work.update({name: out.numel() * layer.in_features})
        )
        for name, layer in plain.named_modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    plain(**batch)
    for hook in hooks:
        hook.remove()
    return sum(work[row.module] for row in plan.rows if (row.op, row.dtype) == ("linear", "fp16")) / sum(work.values())


def main(argv: list[str] | None = None) -> Result:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--level", choices=["O1", "O2"], default="O1")
    parser.add_argument("--html", help="also write the diagnosis as a page")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # Without dropout, so that losses can be compared.
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, use_cache=False).to(options.device).eval()
    sample, others = (batch_of(pairs, tokenizer, options.device) for pairs in (SAMPLE, OTHERS))
    with torch.autocast(options.device, torch.float16):
        print(f"Loss under torch.autocast in fp16: {plain(**sample).loss.item()}\nDiagnosing...\n", flush=True)

    report = ampfx.diagnose(plain, kwargs=sample, level=options.level, dtype="fp16", loss=lambda output: output.loss)
    print(report, end="\n\n", flush=True)
    if options.html:
        report.to_html(options.html)

    scaler = ampfx.Scaler(init_scale=report.init_scale)
    model, _ = ampfx.transform(
        copy.deepcopy(plain), options.level, dtype="fp16", keep_fp32=report.keep_fp32, scaler=scaler
    )
    want, got = plain(**others).loss.item(), model(**others).loss.item()
    share = share_in_half(plain, ampfx.explain(model, kwargs=others), others)
    print(
        f"On other sentences: loss {want:.4f} in fp32 and {got:.4f} repaired, with {share:.0%} of matmul work in fp16"
    )

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for number in range(1, 11):
        optimizer.zero_grad()
        loss = model(**others).loss
        scaler.backward(loss)
        step = scaler.step(optimizer, max_grad_norm=1.0)
        print(f"step {number:2}: loss {loss.item():.4f}" + ", skipped" * step.skipped)
    return Result(report.keep_fp32, want, got, share, loss.item())


if __name__ == "__main__":
    main()
