"""Several ranks in apex's manner, with synchronised batchnorm.

ampfx run torchrun --standalone --nproc-per-node 2 examples/apex/ranks.py --opt-level O2
"""

import argparse
import os

import torch
import torch.distributed as dist
from apex import amp
from apex.parallel import DistributedDataParallel, convert_syncbn_model
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--opt-level", default="O1")
parser.add_argument("--dtype", help="ampfx's one addition: bf16 or fp16")
has_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpus else "cpu")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if args.device == "cuda" else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(dist.get_rank())  # Each rank has its own first weights, which DDP replaces, and its own data.
model = convert_syncbn_model(nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))).to(
    device
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level, dtype=args.dtype)
model = DistributedDataParallel(model, delay_allreduce=True)

for _ in range(60):
    x = torch.randn(64, 8, device=device)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        scaled_loss.backward()
    optimizer.step()

checksum = sum(value.double().sum().item() for value in model.state_dict().values())
print(f"rank {dist.get_rank()}: loss {loss.item():.3f}, checksum {checksum!r}\n", end="")
dist.destroy_process_group()
