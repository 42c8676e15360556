"""Caching, and changes that another machine makes."""

import errno
import os
import subprocess
import time

from support import PAUSE, Case, also_over_v3, run, settle, shell, source_bytes, wait_for

MIB = 1 << 20


@also_over_v3
class Caching(Case):
    def copy_tree(self):
        run("cp", "-a", "/usr/lib/python3.11/json", self.server)
        self.put("large", 5 * MIB + 1)
        (self.server / "link").symlink_to("large")
        (self.server / "twin").hardlink_to(self.server / "large")

    def test_remount_reads_no_source_bytes(self):
        self.copy_tree()
        first = self.mount()
        settle(*first.rglob("*"))
        run("diff", "-r", self.server, first)
        self.assertGreater(source_bytes(first), 5 * MIB)
        run("warmfs", "unmount", first)
        second = self.mount()
        settle(*second.rglob("*"))
        run("diff", "-r", self.server, second)
        self.assertEqual(source_bytes(second), 0)

    def test_prefetch_serves_a_remount_and_another_machine(self):
        self.copy_tree()
        self.spawn("warmfs", "serve", "--listen", "127.0.0.1:7481", "--cache-dir", self.scratch / "served")
        wait_for(lambda: run("bash", "-c", ": </dev/tcp/127.0.0.1/7481", check=False).returncode == 0)
        flags = ("--immutable", "--namespace", "data")
        remote = ("--remote", "127.0.0.1:7481", "--remote-timeout", "30s")
        first = self.mount(*flags, *remote)
        run("warmfs", "prefetch", first)
        run("warmfs", "unmount", first)
        for mount in self.mount(*flags), self.mount(*flags, *remote, source=self.client(self.server), cache="other"):
            run("diff", "-r", self.server, mount)
            self.assertEqual(source_bytes(mount), 0)
            self.assertNotIn("source:list", run("warmfs", "stats", "--json", mount).stdout)

    def test_refresh_sees_past_the_clients_attribute_cache(self):
        self.put("file", 100)
        mount = self.mount("--immutable", source=self.client(self.server, "actimeo=600"))
        run("warmfs", "prefetch", mount)
        # First those that leave the directory's own times alone.
        for change in "echo edited >file", "chmod 600 file", "echo new >added; echo new >new; mv new file", "rm file":
            shell(change, self.server)
            run("warmfs", "refresh", mount)
            look = "stat -c '%n %a %s' *; md5sum *"
            self.assertEqual(shell(look, mount).stdout, shell(look, self.server).stdout, change)

    def test_passthrough_degrades_with_one_warning(self):
        data = self.put("large", 3 * MIB)
        mount = self.mount("--immutable", "--passthrough")
        run("warmfs", "prefetch", mount)
        for _ in range(3):
            self.assertTrue((mount / "large").read_bytes() == data)
        self.assertLessEqual(self.log.read_text().lower().count("warn"), 1, self.log.read_text())


@also_over_v3
class OutsideChanges(Case):
    def recreate(self, name, size):
        """Puts another file under the name, with the same inode number."""
        path = self.server / name
        inode = path.stat().st_ino
        # Makes the server close the files that it keeps open.
        run("exportfs", "-f")
        path.unlink()
        # Lower numbers may be free too.
        for attempt in range(1000):
            self.put(name, size)
            if path.stat().st_ino == inode:
                return
            path.rename(self.scratch / f"spare{attempt}")
        self.fail("the inode number was not reused")

    def test_each_kind_of_change_shows_after_the_ttl(self):
        names = ["rewritten", "backdated", "replaced", "recreated", "grown", "shrunk", "removed"]
        for name in names:
            self.put(name, 5000)
        mount = self.mount()
        settle(*mount.iterdir())
        run("diff", "-r", self.server, mount)
        self.recreate("recreated", 5000)
        before = (self.server / "backdated").stat()
        for name, size in {"rewritten": 5000, "backdated": 5000, "new": 5000, "grown": 9000, "shrunk": 10}.items():
            self.put(name, size)
        os.utime(self.server / "backdated", ns=(before.st_atime_ns, before.st_mtime_ns))
        (self.server / "new").rename(self.server / "replaced")
        (self.server / "removed").unlink()
        time.sleep(PAUSE)
        run("diff", "-r", self.server, mount)
        settle(*mount.iterdir())
        run("diff", "-r", self.server, mount)
        run("warmfs", "unmount", mount)
        run("diff", "-r", self.server, self.mount())

    def test_open_sees_what_another_client_has_closed(self):
        self.put("file", 5000)
        mount = self.mount(source=self.client(self.server, "actimeo=600"))
        for size in 5000, 10:
            settle(mount / "file")
            run("warmfs", "prefetch", mount)
            data = os.urandom(size)
            (self.source / "file").write_bytes(data)
            self.assertTrue((mount / "file").read_bytes() == data)

    def test_truncation_under_a_reader_gives_no_wrong_byte(self):
        # Until its attribute cache ends, the NFSv4 client itself pads a truncated file with zeros.
        mount = self.mount("--ttl", "1h", source=self.client(self.server, "actimeo=600"))
        for name in ("young", "settled"):
            data = self.put(name, 4 * MIB)
            with open(mount / name, "rb", buffering=0) as reader:
                time.sleep(PAUSE if name == "settled" else 0)
                os.truncate(self.server / name, 3 * MIB + 5)
                seen = os.pread(reader.fileno(), MIB, 3 * MIB)
            self.assertTrue(seen == data[3 * MIB : 3 * MIB + 5], f"read {len(seen)} bytes of the {name} file")

    def test_reader_of_a_replaced_file_keeps_it_if_the_server_does(self):
        old = self.put("file", 16 * MIB)
        mounts = self.mount(), self.mount("--immutable", source=self.client(self.server), cache="other")
        settle(*(mount / "file" for mount in mounts))
        readers = [self.enterContext(open(mount / "file", "rb", buffering=0)) for mount in mounts]
        for reader in readers:
            reader.read(1)
        self.put("new", 16 * MIB)
        (self.server / "new").rename(self.server / "file")
        time.sleep(PAUSE)
        for reader in readers:
            try:
                self.assertEqual(os.pread(reader.fileno(), 16, 16 * MIB - 16), old[-16:])
            except OSError as error:
                self.assertEqual(error.errno, errno.ESTALE)
                # Only an NFSv4 server keeps an open file, and only a live mount keeps it open there.
                self.assertTrue(self.version == "3" or reader is readers[1])


@also_over_v3
class StoppedServer(Case):
    def test_cached_files_stay_readable_and_nothing_is_stuck(self):
        warm, cold = self.put("warm", 2 * MIB), self.put("cold", 2 * MIB)
        mount, doomed = self.mount("--immutable"), self.directory()
        self.addCleanup(run, "umount", "--lazy", "--force", doomed, check=False)
        daemon = self.spawn("warmfs", "mount", "--foreground", self.source, doomed, "--disk-size", "0", "--grace", "2s")
        wait_for(doomed.is_mount)
        run("warmfs", "prefetch", mount / "warm")
        os.listdir(mount)
        run("systemctl", "stop", "nfs-server")
        self.addCleanup(run, "systemctl", "start", "nfs-server")

        patient = self.spawn("cmp", mount / "cold", self.server / "cold")
        readers = [self.spawn("cat", path / "cold", stdout=subprocess.DEVNULL) for path in (mount, doomed)]
        time.sleep(PAUSE)
        self.assertTrue((mount / "warm").read_bytes() == warm)
        for reader in readers:
            self.assertIsNone(reader.poll())
            reader.kill()
            reader.wait(10)
        daemon.terminate()
        daemon.wait(20)
        self.assertNotIn(str(doomed), run("cat", "/proc/mounts").stdout)

        run("systemctl", "start", "nfs-server")
        self.assertEqual(patient.wait(100), 0)
        self.assertTrue((mount / "cold").read_bytes() == cold)
