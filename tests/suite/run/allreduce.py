"""An MPI rank. Large messages go straight from one process's memory to another's."""

import mmap
import os
import sys
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
mine = array("q", [world.rank + 1]) * (4 << 20)
total = array("q", [0]) * len(mine)
world.Allreduce(mine, total)

with open(sys.argv[1], "rb") as file:
    model = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    peers = world.allgather((os.getpid(), file.fileno(), model[:: mmap.PAGESIZE]))
    # The page cache holds a file once for each inode.
    opened = [os.stat(f"/proc/{pid}/fd/{descriptor}") for pid, descriptor, _ in peers]
    copies = {(status.st_dev, status.st_ino) for status in opened}
    world.Barrier()

assert len({pages for _, _, pages in peers}) == 1
if world.rank == 0:
    print(f"sum {', '.join(map(str, set(total)))}, {len(copies)} copy")
