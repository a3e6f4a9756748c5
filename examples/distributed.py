"""Fit one mixture to data that several processes each hold a share of.

torchrun --nproc-per-node 2 examples/distributed.py

With --checkpoint, and torchrun's --max-restarts, the fit survives the loss of a process.
"""

import argparse
import os

import torch
import torch.distributed as dist

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=1_000_000, help="on each process")
parser.add_argument("--checkpoint")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
truth = te.GaussianMixture(means=2 * torch.randn(8, 16), covariances=1.0, device=device)
shard = truth.sample(args.rows, seed=dist.get_rank())

gmm = te.GaussianMixture(8, 16)
fit = te.em(gmm, shard, process_group=dist.group.WORLD, checkpoint=args.checkpoint)
if dist.get_rank() == 0:
    mean = fit.log_likelihood / (args.rows * dist.get_world_size())
    print(f"{fit.status} on {dist.get_world_size()} processes, after {fit.n_iter} iterations")
    print(f"Log-likelihood of a row: {mean:.3f} (the truth: {truth(shard).mean():.3f})")
dist.destroy_process_group()
