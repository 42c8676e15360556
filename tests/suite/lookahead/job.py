"""One rank of two, which knows nothing of warmfs. Usage: job.py DATA WARMFS

After its first batch it prints its order and waits for a file named `go`. At its end it prints the mount's stats.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader, Dataset, DistributedSampler

root = Path(sys.argv[1])
names = [f"d{index // 100:02}/f{index:05}" for index in range(600)]


class Files(Dataset):
    def __getitem__(self, index):
        return len((root / names[index]).read_bytes())


sampler = DistributedSampler(names, num_replicas=2, rank=1)
for step, _ in enumerate(DataLoader(Files(), batch_size=4, sampler=sampler, num_workers=1)):
    if step == 0:
        print(json.dumps({"pid": os.getpid(), "order": [names[index] for index in sampler]}), flush=True)
        while not Path("go").exists():
            time.sleep(0.02)
subprocess.run([sys.argv[2], "stats", "--json", root], check=True)
