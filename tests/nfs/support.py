"""What the tests share: NFS clients and warmfs mounts that end with the test, and a limit on its time."""

import faulthandler
import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

# Longer than a file must hold still to be cached, and than the TTL plus the attribute cache of `client`.
PAUSE = 2.5


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)
    assert not check or done.returncode == 0, f"{command} exited {done.returncode}: {done.stdout}{done.stderr}"
    return done


def shell(script, directory, user="root", check=True):
    return run("runuser", "-u", user, "--", "sh", "-ec", f"cd {directory}; {script}", check=check)


def wait_for(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)


def source_bytes(mount):
    return json.loads(run("warmfs", "stats", "--json", mount).stdout)["tiers"]["source"]["bytes_read"]


def settle(*paths):
    """Has a live mount see each file unchanged for long enough to cache it."""
    for pause in (PAUSE, 0):
        for path in paths:
            path.stat()
        time.sleep(pause)


def also_over_v3(case):
    """Repeats a test case over NFSv3."""
    name = f"{case.__name__}V3"
    setattr(sys.modules[case.__module__], name, type(name, (case,), {"version": "3", "__module__": case.__module__}))
    return case


class Case(unittest.TestCase):
    """`server` is an exported directory, and so stands for another machine. `source` is a client's view of it."""

    version = "4.2"

    def run(self, result=None):
        """Tells of a failure at once, since the machine may not live to give the summary."""
        super().run(result)
        for test, report in result.failures + result.errors:
            if test is self:
                print(report, self.log.read_text() if self.log.exists() else "", flush=True)
        return result

    def setUp(self):
        faulthandler.dump_traceback_later(240, exit=True)
        self.scratch = self.directory("/var/tmp")
        self.log = self.scratch / "log"
        self.server = self.directory("/srv/plain")
        self.source = self.client(self.server)

    def directory(self, parent=None):
        path = Path(tempfile.mkdtemp(dir=parent or self.scratch))
        path.chmod(0o755)
        return path

    def client(self, exported, options="actimeo=1"):
        path = self.directory()
        run("mount", "-t", "nfs", "-o", f"vers={self.version},nosharecache,{options}", f"127.0.0.1:{exported}", path)
        self.addCleanup(run, "umount", "--lazy", path)
        return path

    def mount(self, *flags, source=None, cache="cache"):
        path = self.directory()
        flags += ("--cache-dir", self.scratch / cache, "--log-file", self.log)
        run("warmfs", "mount", source or self.source, path, *flags)
        self.addCleanup(run, "umount", "--lazy", "--force", path, check=False)
        return path

    def spawn(self, *command, **options):
        process = subprocess.Popen(command, **options)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def put(self, name, size):
        data = os.urandom(size)
        (self.server / name).write_bytes(data)
        return data
