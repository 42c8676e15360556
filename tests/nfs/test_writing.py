"""Changes through a live mount, locks, and what the server refuses."""

import errno
import fcntl
import os

from support import Case, also_over_v3, run, shell, wait_for


@also_over_v3
class Writing(Case):
    def test_changes_reach_the_server(self):
        script = """mkdir -p a/b; seq 100000 >a/f; echo more >>a/f; ln a/f a/b/twin; ln -s a/f link; echo x >>a/b/twin
            cp -p a/f copy; truncate -s 777 copy; chmod 640 copy; echo new >new; mv new a/b/old; mv a/b c
            echo newer >new; mv new c/old; chown daemon c/old; cat a/f link c/* copy | cksum
            find . -type f -printf '%p %s %n %m %u\\n' | sort"""
        plain = self.directory()
        self.assertEqual(shell(script, self.mount()).stdout, shell(script, plain).stdout)
        run("diff", "-r", plain, self.server)

    def test_git_works(self):
        script = """git init -q; git config user.name test; git config user.email test@localhost
            cp /usr/lib/python3.11/json/*.py .; git add .; git commit -qm one; git checkout -qb other
            git rm -q tool.py; git commit -qm two; git checkout -q -; git gc -q; git fsck; git status --porcelain"""
        self.assertEqual(shell(script, self.mount()).stdout, "")
        shell("git fsck", self.server)
        self.assertEqual(list(self.server.rglob(".nfs*")), [])

    def test_open_file_outlives_its_name_and_leaves_nothing(self):
        mount = self.mount()
        for mode in "rb", "r+b":
            (mount / "file").write_bytes(b"kept")
            with open(mount / "file", mode) as file:
                (mount / "file").unlink()
                self.assertEqual(file.read(), b"kept")
            wait_for(lambda: not os.listdir(self.server))

    def test_directory_can_be_removed_right_after_its_files_are_closed(self):
        directory = self.mount() / "directory"
        for turn in range(60):
            directory.mkdir()
            with open(directory / "file", "wb") as file:
                file.write(b"data")
                if turn % 3 == 2:
                    (directory / "file").unlink()
            if turn % 3 == 1:
                (directory / "file").read_bytes()
            (directory / "file").unlink(missing_ok=True)
            directory.rmdir()

    def test_tree_can_be_removed_right_after_reading(self):
        run("cp", "-a", "/usr/lib/python3.11/json", self.server)
        shell("find json -type f -exec cat {} + >/dev/null; rm -rf json", self.mount())
        self.assertEqual(os.listdir(self.server), [])

    def test_full_server_is_reported_and_its_refusal_is_not_cached(self):
        server = self.directory("/srv/small")
        self.addCleanup(run, "rm", "-r", server)
        mount = self.mount(source=self.client(server))
        with self.assertRaises(OSError) as raised, open(mount / "file", "wb") as file:
            file.write(os.urandom(6 << 20))
        self.assertEqual(raised.exception.errno, errno.ENOSPC)
        wait_for(lambda: (mount / "file").read_bytes() == (server / "file").read_bytes())

    def test_locks_exclude_another_client_and_show_what_it_wrote(self):
        self.put("file", 8)
        mount = self.mount("--ttl", "1h", source=self.client(self.server, "actimeo=600"))
        for lock in fcntl.flock, fcntl.lockf:
            with open(mount / "file", "r+b", 0) as ours, open(self.source / "file", "r+b", 0) as theirs:
                for holder, other in (ours, theirs), (theirs, ours), (ours, theirs):
                    data = os.urandom(8)
                    lock(holder, fcntl.LOCK_EX)
                    self.assertRaises(BlockingIOError, lock, other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.pwrite(holder.fileno(), data, 0)
                    lock(holder, fcntl.LOCK_UN)
                    lock(other, fcntl.LOCK_SH)
                    self.assertEqual(os.pread(other.fileno(), 8, 0), data)
                    lock(other, fcntl.LOCK_UN)


@also_over_v3
class SquashedRoot(Case):
    def setUp(self):
        super().setUp()
        self.server = self.directory("/srv/squashed")
        shell("install -d -o daemon -g daemon -m 700 home; install -d -m 777 public", self.server)
        shell("umask 077; mkdir home/inner; seq 200000 >home/inner/secret", self.server, "daemon")
        self.source = self.client(self.server)

    def test_users_get_the_servers_verdict(self):
        mount = self.mount("--allow-other")
        shell("cd home; umask 077; cp -r inner copy; chmod 400 copy/secret; mv copy moved; ls -lR", mount, "daemon")
        shell(f"diff -r home {self.server}/home; rm -r home/moved", mount, "daemon")
        self.assertIn("Permission denied", shell("cat home/inner/secret", mount, "bin", check=False).stderr)
        self.assertIn("Permission denied", shell("echo hello >home/new", mount, check=False).stderr)
        for user in "bin", "root":
            shell(f"echo hello >public/{user}", mount, user)
        self.assertEqual([(self.server / "public" / name).owner() for name in ("bin", "root")], ["bin", "nobody"])

    def test_owner_reads_private_files_on_an_immutable_mount(self):
        mount = self.mount("--allow-other", "--immutable")
        shell(f"diff -r home {self.server}/home", mount, "daemon")
        self.assertIn("Permission denied", shell("cat home/inner/secret", mount, "bin", check=False).stderr)

    def test_user_mounts_their_own_directory(self):
        place = self.directory()
        run("chown", "daemon", place)
        self.addCleanup(run, "umount", "--lazy", "--force", place / "mount", check=False)
        script = f"""mkdir mount; warmfs mount {self.source}/home mount --cache-dir cache; echo hello >mount/new
            diff -r mount {self.server}/home; warmfs unmount mount"""
        shell(script, place, "daemon")
