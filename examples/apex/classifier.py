"""An image classifier in apex's manner, with accumulation, clipping and resume.

ampfx run examples/apex/classifier.py --opt-level O2 --checkpoint digits.pt
"""

import argparse
import os

import torch
from apex import amp
from apex.optimizers import FusedSGD
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--opt-level", default="O1")
parser.add_argument("--loss-scale")
parser.add_argument("--keep-batchnorm-fp32")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--checkpoint", help="resumed from, if it exists")
parser.add_argument("--dtype", help="ampfx's one addition: bf16 or fp16")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

device = args.device
digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float().to(device), torch.tensor(digits.target).to(device)
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)).to(device)
optimizer = FusedSGD(model.parameters(), lr=0.1, momentum=0.9)
model, optimizer = amp.initialize(
    model,
    optimizer,
    opt_level=args.opt_level,
    keep_batchnorm_fp32=args.keep_batchnorm_fp32,
    loss_scale=args.loss_scale,
    dtype=args.dtype,
)

start = 0
if args.checkpoint and os.path.exists(args.checkpoint):
    checkpoint = torch.load(args.checkpoint)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    amp.load_state_dict(checkpoint["amp"])
    start = checkpoint["epoch"]

for epoch in range(start, args.epochs):
    torch.manual_seed(epoch)
    for index, batch in enumerate(torch.randperm(1280).view(-1, 32), 1):
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch]) / 2
        with amp.scale_loss(loss, optimizer, delay_unscale=index % 2 != 0) as scaled_loss:
            scaled_loss.backward()
        if index % 2 == 0:
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    if args.checkpoint:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "amp": amp.state_dict()}
        torch.save({**state, "epoch": epoch + 1}, args.checkpoint)

accuracy = (model.eval()(images[1280:]).argmax(1) == labels[1280:]).float().mean().item()
print(f"accuracy {accuracy:.3f}")
