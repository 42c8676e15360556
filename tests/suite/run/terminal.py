"""Types at an interactive bash, with argv[1] in place of RUN, and prints the exit statuses that bash saw."""

import contextlib
import os
import pty
import re
import select
import sys
import time
from pathlib import Path

CTRL_C, CTRL_D, CTRL_Z, CTRL_BACKSLASH = "\x03", "\x04", "\x1a", "\x1c"
PROMPT = r"status (\d+)>"
# Its output differs from the echo of what was typed.
READER = "sh -c 'echo re''ady; exec tr a-z A-Z'"
IS_SLEEPING = "sh -c 'echo re''ady; exec sleep 99'"
# Once it has read, it has been given the terminal, and no SIGCONT is on its way.
READS_THEN_SLEEPS = "sh -c 'echo re''ady; read line; echo TE''XT; exec sleep 99'"
RESUME = [("fg\n", "tr a-z"), ("again\n", "AGAIN"), (CTRL_D, PROMPT)]

# Each step types some keys and waits for some output.
CASES = [
    [(f"RUN {IS_SLEEPING}\n", "ready"), (CTRL_C, PROMPT)],
    [(f"RUN {IS_SLEEPING}\n", "ready"), (CTRL_BACKSLASH, PROMPT)],
    [(f"RUN {READER}\n", "ready"), ("text\n", "TEXT"), (CTRL_Z, PROMPT), *RESUME],
    # `timeout` makes a process group of its own.
    [(f"RUN timeout 99 {IS_SLEEPING}\n", "ready"), (CTRL_C, PROMPT)],
    [(f"RUN timeout 99 {IS_SLEEPING} | cat\n", "ready"), (CTRL_C, PROMPT)],
    [(f"RUN timeout 99 {READER}\n", "ready"), ("text\n", "TEXT"), (CTRL_Z, PROMPT), *RESUME],
    [
        (f"RUN timeout 99 {READS_THEN_SLEEPS}\n", "ready"),
        ("text\n", "TEXT"),
        (CTRL_Z, PROMPT),
        ("bg\n", PROMPT),
        ("kill %%; wait $!\n", PROMPT),
    ],
    [("RUN sh -c 'kill -TSTP $$; exit 3'\n", PROMPT), ("fg\n", PROMPT)],
    [("RUN sh -c 'kill -STOP $$; kill -STOP $$; exit 4'\n", PROMPT), ("fg\n", PROMPT), ("fg\n", PROMPT)],
    # Someone else continues the command alone.
    [
        ("RUN sh -c 'echo $$ >$0; kill -STOP $$; exit 5' home/pid$$\n", PROMPT),
        ("job=$(jobs -p %%); kill -CONT $(cat home/pid$$); while kill -0 $job; do sleep 0.05; done\n", PROMPT),
    ],
    # It stops in the background when it reads.
    [(f"RUN {READER} & wait $!\n", PROMPT), *RESUME],
    # It catches Ctrl-Z, and does not stop.
    [
        ('RUN bash -c \'trap "echo cau""ght; exit 6" TSTP; echo re""ady; while :; do :; done\'\n', "ready"),
        (CTRL_Z, PROMPT),
    ],
    # The rest of a pipeline keeps the terminal.
    [("RUN echo re''ady | { cat; head -1 /dev/tty | tr a-z A-Z; }\n", "ready"), ("text\n", "TEXT"), ("", PROMPT)],
    # A shell with job control of its own.
    [
        ("RUN bash --norc\n", PROMPT),
        (f"{READER}\n", "ready"),
        (CTRL_Z, PROMPT),
        *RESUME,
        ("suspend\n", PROMPT),
        ("fg\n", PROMPT),
        ("exit 7\n", PROMPT),
    ],
]


class Terminal:
    def __init__(self) -> None:
        self.shell, self.master = pty.fork()
        if self.shell == 0:
            os.environ.update(PS1="status $?>", TERM="dumb", HISTFILE="/dev/null")
            os.execvp("env", ["env", "--default-signal", "bash", "--norc", "-i"])
        self.unread = ""

    def step(self, keys: str, awaited: str) -> tuple[str, ...]:
        os.write(self.master, keys.replace("RUN", sys.argv[1]).encode())
        while not (found := re.search(awaited, self.unread)):
            if not select.select([self.master], [], [], 30)[0]:
                sys.exit(f"no {awaited!r} after {keys!r}, only {self.unread!r}")
            self.unread += os.read(self.master, 4096).decode()
        self.unread = self.unread[found.end() :]
        # The prompt comes once the shell's own child has stopped. A reader below that could still take the next keys.
        while keys == CTRL_Z and self.has_runnable_process():
            time.sleep(0.005)
        return found.groups()

    def has_runnable_process(self) -> bool:
        for process in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                stat = Path("/proc", process, "stat").read_text(errors="replace")
                state, _, _, session = stat.rpartition(")")[2].split()[:4]
                if state == "R" and int(session) == self.shell:
                    return True
        return False


terminal = Terminal()
terminal.step("", PROMPT)
terminal.step("ulimit -c 0\n", PROMPT)
for case in CASES:
    print(case[0][0].strip(), [status for step in case for status in terminal.step(*step)], flush=True)
