"""Kills and upgrades on a kernel that cannot resend requests. load.py is that of tests/suite/keeper."""

import faulthandler
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support import Case, run, wait_for

READERS = ["read", "read_mapping", "list_directory"]
WRITERS = ["append", "change_names", "lock", "read_unlinked"]
BLOWS = 4
# Eight programs share one emulated processor.
PATIENCE = 200


def stats(mount):
    return json.loads(run("warmfs", "stats", "--json", mount).stdout)


def kill(mount):
    os.kill(stats(mount)["pid"], signal.SIGKILL)


def upgrade(mount):
    run("warmfs", "upgrade", mount)


class Keeper(Case):
    def storm(self, blow, roles, tolerance, *flags):
        """Gives the roles that met a failure which `tolerance` allows."""
        self.assertLess([int(part) for part in os.uname().release.split(".")[:2]], [6, 9])
        faulthandler.dump_traceback_later(4 * PATIENCE, exit=True)
        (self.server / "d00").mkdir()
        for index in range(10):
            self.put(f"d00/f{index}", 10_000 * index)
        self.put("big", 3 << 20)
        mount, stop, loads = self.mount(*flags), self.scratch / "stop", {}
        for role in roles:
            output = self.enterContext(open(self.scratch / role, "wb"))
            # Or they would starve a starting worker of the one processor.
            command = ["nice", "-n19", sys.executable, "load.py", role, mount, self.server, stop, tolerance]
            loads[role] = self.spawn(*command, stdout=output)

        def steps(role):
            self.assertIsNone(loads[role].poll(), role)
            return (self.scratch / role).stat().st_size

        for turn in range(BLOWS + 1):
            for role, before in {role: steps(role) for role in roles}.items():
                try:
                    wait_for(lambda role=role, before=before: steps(role) > before + 1, PATIENCE)
                except AssertionError:
                    if loads[role].poll() is not None:
                        raise
                    self.fail(f"{role} is stuck after {turn}:\n" + Path(f"/proc/{loads[role].pid}/stack").read_text())
            if turn < BLOWS:
                time.sleep(1)
                blow(mount)
        stop.touch()
        self.assertEqual({role: load.wait(PATIENCE) for role, load in loads.items()}, dict.fromkeys(roles, 0))
        self.assertEqual(stats(mount)["restarts"], BLOWS if blow is kill else 0)
        return {role for role in roles if "x" in (self.scratch / role).read_text()}

    def test_kills_fail_no_read_of_a_dataset(self):
        self.assertLessEqual(self.storm(kill, READERS, "old-kernel", "--immutable"), {"list_directory"})

    def test_kills_hang_nothing_and_double_no_change(self):
        self.storm(kill, READERS + WRITERS, "old-kernel")

    def test_upgrades_fail_nothing(self):
        self.storm(upgrade, [*READERS, *WRITERS, "write_mapping"], "nothing")

    def test_waiter_for_a_lock_holds_up_an_upgrade_and_is_told_of_a_kill(self):
        self.put("file", 1)
        mount = self.mount()
        with open(mount / "file", "r+b") as holder, open(self.source / "file", "r+b") as outsider:
            fcntl.flock(holder, fcntl.LOCK_EX)
            waiter = self.spawn("flock", mount / "file", "true", stderr=subprocess.PIPE, text=True)
            wait_for(lambda: "fuse_setlk" in Path(f"/proc/{waiter.pid}/stack").read_text())
            self.assertIn("waiting for a lock", run("warmfs", "upgrade", mount, check=False).stderr)
            kill(mount)
            self.assertIn("No locks available", waiter.communicate(timeout=60)[1])
            self.assertRaises(BlockingIOError, fcntl.flock, outsider, fcntl.LOCK_EX | fcntl.LOCK_NB)
