"""The units of docs/examples and the fstab line of docs/deployment.md, as they are written there."""

import os
import shutil
import urllib.error
import urllib.request
from pathlib import Path

from support import Case, run, shell, source_bytes, wait_for


def main_process(unit):
    return run("systemctl", "show", "--value", "--property", "MainPID", unit).stdout.strip()


def is_mounted():
    return " /mnt/datasets fuse.warmfs " in Path("/proc/mounts").read_text()


class Systemd(Case):
    def configure(self, fstab_line=""):
        self.put("file", 5000)
        os.makedirs("/mnt/datasets", exist_ok=True)
        Path("/etc/fstab").write_text(f"127.0.0.1:{self.server} /nfs/datasets nfs defaults 0 0\n{fstab_line}\n")
        run("systemctl", "daemon-reload")
        self.addCleanup(run, "systemctl", "stop", "nfs-datasets.mount")

    def check_mount(self):
        shell(f"cmp /mnt/datasets/file {self.server}/file", "/", "daemon")

    def test_mount_unit_starts_restarts_and_stops(self):
        shutil.copy("warmfs-mount.service", "/etc/systemd/system")
        self.configure()
        run("systemctl", "start", "warmfs-mount")
        self.check_mount()
        killed = main_process("warmfs-mount")
        run("kill", "-KILL", killed)
        wait_for(lambda: main_process("warmfs-mount") not in ("0", killed))
        run("systemctl", "start", "warmfs-mount")
        self.check_mount()
        with open("/mnt/datasets/file", "rb"):
            run("systemctl", "stop", "warmfs-mount")
        self.assertFalse(is_mounted())
        self.assertEqual(run("systemctl", "show", "--property", "Result", "warmfs-mount").stdout, "Result=success\n")

    def test_fstab_line_mounts_at_start_and_on_demand(self):
        [line] = [line for line in Path("deployment.md").read_text().splitlines() if line.startswith("/nfs/datasets ")]
        for options, unit in ("nofail", "mount"), ("nofail,x-systemd.automount", "automount"):
            self.configure(line.replace("nofail", options))
            run("systemctl", "start", f"mnt-datasets.{unit}")
            self.check_mount()
            self.assertTrue(is_mounted())
            run("warmfs", "stats", "/mnt/datasets")
            run("systemctl", "stop", f"mnt-datasets.{unit}", "nfs-datasets.mount")
            self.assertFalse(is_mounted())

    def test_server_unit_wants_its_token_and_stores(self):
        shutil.copy("warmfs-serve.service", "/etc/systemd/system")
        shell("umask 077; mkdir -p warmfs; echo secret >warmfs/token", "/etc")
        self.configure()
        run("systemctl", "start", "warmfs-serve")
        self.addCleanup(run, "systemctl", "stop", "warmfs-serve")
        with self.assertRaisesRegex(urllib.error.HTTPError, "401"):
            urllib.request.urlopen("http://127.0.0.1:7480/v1/00/00", timeout=30)
        remote = ("--remote", "127.0.0.1:7480", "--remote-timeout", "30s", "--token-file", "/etc/warmfs/token")
        run("warmfs", "prefetch", self.mount("--immutable", *remote))
        run("systemctl", "restart", "warmfs-serve")
        other = self.mount("--immutable", *remote, cache="other")
        run("diff", "-r", self.server, other)
        self.assertEqual(source_bytes(other), 0)
