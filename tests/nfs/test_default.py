"""What a default mount answers, and how often it asks the server, beside the client that it is built on."""

import os
from pathlib import Path

from support import Case, also_over_v3, run, settle, shell


def walk(root):
    def fail(error):
        raise error

    return sorted(
        (os.path.relpath(os.path.join(directory, name), root), Path(directory, name).read_bytes())
        for directory, _, names in os.walk(root, onerror=fail)
        for name in names
    )


def calls_to_server():
    lines = Path("/proc/net/rpc/nfs").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("rpc "))


@also_over_v3
class CrossedMounts(Case):
    def test_child_that_the_client_mounts_on_first_use_is_walked(self):
        server = Path("/srv/crossed")
        shell("mkdir -p child/deeper; echo top >top; echo one >child/one; echo two >child/deeper/two", server)
        for flags in (), ("--ttl", "1h"), ("--immutable",):
            with self.subTest(flags):
                self.assertEqual(walk(self.mount(*flags, source=self.client(server))), walk(server))


@also_over_v3
class Default(Case):
    def test_file_that_another_machine_has_closed_is_read_as_it_is_now(self):
        old = self.put("file", 1000)
        mount = self.mount(source=self.client(self.server, "actimeo=600"))
        settle(mount / "file")
        for _ in range(2):
            self.assertEqual((mount / "file").read_bytes(), old)
        new = self.put("file", 1000)
        self.assertEqual((mount / "file").read_bytes(), new)

    def test_cold_programs_ask_the_server_little_more_than_without_warmfs(self):
        files = 40
        for index in range(files):
            self.put(f"file{index}", 1000)
        # Besides, each file is checked once after it is read.
        for script, checks in ("ls -l", 0), ("cat file* | cksum", files):
            counts = []
            bare = self.client(self.server, "actimeo=600")
            mount = self.mount(source=self.client(self.server, "actimeo=600"))
            for directory in bare, mount:
                before = calls_to_server()
                run("sh", "-c", script, cwd=directory)
                counts.append(calls_to_server() - before)
            print(f"{script}: {counts[1]} calls, bare {counts[0]}", flush=True)
            self.assertLessEqual(counts[1], counts[0] * 1.1 + checks + 5)
