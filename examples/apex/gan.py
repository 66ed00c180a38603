"""A GAN in apex's manner, with two optimizers and three losses. It learns a Gaussian around (2, -1).

ampfx run examples/apex/gan.py --opt-level O2
"""

import argparse

import torch
from apex import amp
from apex.optimizers import FusedAdam
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--opt-level", default="O1")
parser.add_argument("--dtype", help="ampfx's one addition: bf16 or fp16")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

device = args.device
torch.manual_seed(0)
generator, critic = (
    nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, outputs)).to(device) for outputs in (2, 1)
)
optimizers = [FusedAdam(net.parameters(), lr=lr, betas=(0.5, 0.999)) for net, lr in ((generator, 2e-3), (critic, 1e-2))]
[generator, critic], [generator_optimizer, critic_optimizer] = amp.initialize(
    [generator, critic], optimizers, opt_level=args.opt_level, num_losses=3, dtype=args.dtype
)
criterion, ones = nn.BCEWithLogitsLoss(), torch.ones(64, 1, device=device)

means = []
for _ in range(400):
    real = (torch.randn(64, 2) * 0.5 + torch.tensor([2.0, -1.0])).to(device)
    fake = generator(torch.randn(64, 2, device=device))
    critic.zero_grad()
    with amp.scale_loss(criterion(critic(real), ones), critic_optimizer, loss_id=0) as scaled_loss:
        scaled_loss.backward()
    with amp.scale_loss(criterion(critic(fake.detach()), 1 - ones), critic_optimizer, loss_id=1) as scaled_loss:
        scaled_loss.backward()
    critic_optimizer.step()

    generator.zero_grad()
    with amp.scale_loss(criterion(critic(fake), ones), generator_optimizer, loss_id=2) as scaled_loss:
        scaled_loss.backward()
    generator_optimizer.step()
    means.append(fake.detach().mean(0))

mean = torch.stack(means[-100:]).mean(0).tolist()
print(f"mean of the samples {mean[0]:.2f}, {mean[1]:.2f}")
