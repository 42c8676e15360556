"""A torchrun rank. Rank 0 saves over the checkpoint at each step, and every rank loads it after a barrier."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

data = Path(sys.argv[1])
checkpoint = data / "out/checkpoint"
dist.init_process_group("gloo")
model = torch.frombuffer(bytearray((data / "model").read_bytes()), dtype=torch.uint8)[:1000].long()

first = torch.load(checkpoint)["step"] if checkpoint.exists() else 0
for step in range(first + 1, first + 3):
    dist.barrier()
    if dist.get_rank() == 0:
        torch.save({"step": step, "weights": model * step}, data / "out/new")
        (data / "out/new").replace(checkpoint)
    dist.barrier()
    loaded = torch.load(checkpoint)
    assert loaded["step"] == step and loaded["weights"].equal(model * step)

namespaces = [torch.tensor(0), torch.tensor(0)]
dist.all_gather(namespaces, torch.tensor(os.stat("/proc/self/ns/mnt").st_ino))
if dist.get_rank() == 0:
    print(f"steps {first} to {step}, {len(set(map(int, namespaces)))} namespace")
dist.destroy_process_group()
