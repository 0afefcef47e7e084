"""failing_trainer.py FAULT: rank 1 fails while rank 0 waits for it in DDP's all-reduce."""

import os
import sys

import torch

import muonshard

fault = sys.argv[1]
if fault.endswith("mpi4py"):
    from mpi4py import MPI  # noqa: F401

ranks = muonshard.init()
print(f"pid {os.getpid()}", flush=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = muonshard.Muon(muonshard.param_groups(model))
for step in range(3):
    if step == 1 and ranks.rank == 1:
        if fault.startswith("raise"):
            raise KeyError("the trainer's own fault")
        raise SystemExit(int(fault))
    model(torch.ones(4)).sum().backward()
    optimizer.step()
