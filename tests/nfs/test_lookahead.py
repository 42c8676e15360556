"""With hints, a reader waits for no call to the NFS server."""

import os
import re
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

from support import Case, also_over_v3, run

COUNT = 16
NAMES = [f"file{index}" for index in range(2 * COUNT)]
# The server's clock may differ, so a file is fetched ahead only once it is a minute old. These age during other tests.
EXPORTED = Path(tempfile.mkdtemp(dir="/srv/plain"))
for name in NAMES:
    (EXPORTED / name).write_bytes(os.urandom(4096))
OLD_ENOUGH = time.monotonic() + 61

# Hints its files, says when they are all fetched, and reads them when it is told to.
READER = """
import sys, threading, warmfs
warmfs.hint(sys.argv[1:])
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
print(flush=True)
input()
print(sum(len(open(name, "rb").read()) for name in sys.argv[1:]), flush=True)
input()
"""


@also_over_v3
class Hints(Case):
    def setUp(self):
        super().setUp()
        time.sleep(max(0, OLD_ENOUGH - time.monotonic()))
        self.source = self.client(EXPORTED, "actimeo=60")

    def calls(self):
        """How many this client has made."""
        mounts = Path("/proc/self/mountstats").read_text().split("device ")
        ours = next(text for text in mounts if f" mounted on {self.source} " in text)
        return sum(map(int, re.findall(r"^\s+[A-Z_]+: (\d+)", ours, re.MULTILINE)))

    def settled_calls(self):
        """Once the fetches that were under way, and their closes, are through."""
        while True:
            before = self.calls()
            time.sleep(0.2)
            if self.calls() == before:
                return before

    def calls_to_read(self, mount, names):
        before = self.settled_calls()
        for name in names:
            self.assertTrue((mount / name).read_bytes() == (EXPORTED / name).read_bytes())
        return self.calls() - before

    def follow(self, mount, names):
        run("warmfs", "prefetch", mount, "--follow", "--files-from", "-", input="\n".join(names))

    def test_a_default_mount(self):
        mount = self.mount()
        self.assertGreaterEqual(self.calls_to_read(mount, NAMES[COUNT:]), COUNT)
        self.follow(mount, NAMES[:COUNT])
        self.assertLessEqual(self.calls_to_read(mount, NAMES[:COUNT]), 2)

    def test_an_immutable_mount(self):
        mount = self.mount("--immutable")
        before = self.calls()
        self.follow(mount, NAMES[:COUNT])
        self.assertGreaterEqual(self.settled_calls() - before, COUNT)
        self.assertLessEqual(self.calls_to_read(mount, NAMES[:COUNT]), 2)

    def test_the_python_package_in_a_run(self):
        command = ["warmfs", "run", "--lookahead", "--quiet", "--cache-dir", self.scratch / "cache", self.source, "--"]
        command += ["python3", "-c", READER, *(self.source / name for name in NAMES[:COUNT])]
        reader = self.spawn(*command, stdin=PIPE, stdout=PIPE, bufsize=0)
        reader.stdout.readline()
        before = self.settled_calls()
        reader.stdin.write(b"\n")
        self.assertEqual(int(reader.stdout.readline()), COUNT * 4096)
        self.assertLessEqual(self.calls() - before, 2)
        reader.stdin.write(b"\n")
        self.assertEqual(reader.wait(60), 0)
