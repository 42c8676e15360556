"""The benchmark's command line, and its order of work."""

import argparse
import os
import platform
import re
import secrets
import textwrap
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from . import programs, session, tables
from .cases import CASES, GROUPS
from .publish import publish
from .results import BASELINE, PEERS, WARMFS, Cell, Results
from .rig import Build, Rig, Trial
from .session import FAILURES, REPOSITORY, TARGET, TOOLS, TORCH_PYTHON, OvertimeError, positive, program_path, say

# For a row's data, or for what its contenders share.
PREPARATION_LIMIT_S = 1800

ROW_LIST = "\n".join(
    textwrap.fill(
        f"{group}: {', '.join(name + '*' * case.is_slow for name, case in cases.items())}",
        110,
        initial_indent="  ",
        subsequent_indent="      ",
        break_on_hyphens=False,
    )
    for group, cases in GROUPS.items()
)

DESCRIPTION = f"""\
Measures warmfs beside the bare source, the local disk and its peers, and prints Markdown. Each measurement is saved
as it is made, and a row that is measured again replaces only itself. --publish then writes the manual's tables.

It needs `scripts/setup test benchmark rclone`, becomes root with sudo, and drops the page cache. Run it on an
idle machine. A measurement that fails is reported, the others go on, and the exit status is 1.

groups, and their rows (* takes minutes, and runs only if it is named):
{ROW_LIST}"""


def row_names(text: str) -> list[str]:
    names = []
    for name in text.split(","):
        if name in GROUPS:
            names += [row for row, case in GROUPS[name].items() if not case.is_slow]
        elif name in CASES:
            names.append(name)
        else:
            raise argparse.ArgumentTypeError(f"no row or group {name!r}; --help lists them")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", type=row_names, metavar="NAME,...", help="run only these rows or groups, in this order")
    add("--skip", type=row_names, default=[], metavar="NAME,...", help="leave out these rows or groups")
    add("--baseline", type=program_path, metavar="PATH", help="measure this warmfs too")
    add("--no-peers", action="store_true", help=f"leave out {', '.join(PEERS)}")
    add("--rounds", type=positive, default=3, metavar="N", help="the most measurements of each contender (3)")
    add("--row-time", type=positive, default=8, metavar="SECONDS", help="begin no round that would end later (8)")
    add("--timeout", type=positive, default=120, metavar="SECONDS", help="give a measurement up after this (120)")
    add("--shrink", type=positive, default=1, metavar="N", help="divide the data by N, to try a row out")
    add("--flag", action="append", default=[], metavar="FLAG", help="for each warmfs, as in --flag=--memory-size=0")
    add("--prepare", action="store_true", help="generate the rows' data, and measure nothing")
    add("--show", action="store_true", help="print the saved results, and measure nothing")
    add(
        "--publish",
        type=Path,
        nargs="?",
        const=REPOSITORY / "docs",
        metavar="DIR",
        help="write the saved results into benchmarks.md and utilisation.png there (docs), and measure nothing",
    )
    add("--results", type=Path, default=TARGET / "benchmark.json", metavar="FILE", help="(target/benchmark.json)")
    add(
        "--work",
        type=Path,
        default=TOOLS / "benchmark",
        metavar="DIR",
        help="where 4 GB of data are kept between runs; its disk is the local one (target/tools/benchmark)",
    )
    add("--slowfs", type=program_path, metavar="PATH", help="use this slow source instead of building one")
    session.add_common_arguments(parser)
    arguments = parser.parse_args()
    chosen = arguments.only or row_names(",".join(GROUPS))
    arguments.rows = [name for name in dict.fromkeys(chosen) if name not in arguments.skip]
    return arguments


def describe_machine(rig: Rig) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = programs.run("findmnt", "--noheadings", "--output", "FSTYPE", "--target", rig.work).split()[-1]
    script = "import sys, importlib.metadata as m; print(*(f'{n} {m.version(n)}' for n in sys.argv[1:]), sep=', ')"
    versions = []
    for command in (
        [rig.build.binary, "--version"],
        [TORCH_PYTHON, "-c", script, "torch", "pfio"],
        [programs.RCLONE, "--version"],
    ):
        if Path(str(command[0])).exists():
            versions.append(programs.run(*map(str, command)).splitlines()[0])
    text = (
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}, "
        f"{memory:.0f} GiB, {filesystem}, Linux {platform.release()}; {', '.join(versions)}."
    )
    if rig.shrink > 1:
        text += f" The data were shrunk {rig.shrink} times."
    if rig.extra_flags:
        text += f" Each warmfs also had `{' '.join(rig.extra_flags)}`."
    return text


def failure_of(error: Exception) -> str:
    """Tells all of it, and gives its first and last lines."""
    say(str(error) if isinstance(error, (*FAILURES, OvertimeError)) else traceback.format_exc())
    lines = str(error).splitlines() or [repr(error)]
    return " ... ".join(dict.fromkeys([lines[0], lines[-1]]))


def measure_cell(rig: Rig, contender: Callable[[], float], cell: Cell, timeout_s: int) -> None:
    rig.trial = Trial()
    try:
        with session.time_limit(timeout_s):
            cell.values.append(contender())
    except Exception as error:  # noqa: BLE001
        cell.failure = failure_of(error)
    for template, count in rig.trial.counts.items():
        cell.counts.setdefault(template, []).append(count)
    cell.doubts += rig.trial.doubts


def measure_row(rig: Rig, name: str, results: Results, arguments: argparse.Namespace, machine: str) -> None:
    """Whatever goes wrong, the measurements so far are kept and the next row runs."""
    case, row = CASES[name], results.begin(name, machine)
    try:
        with session.time_limit(PREPARATION_LIMIT_S), case.contenders(rig) as contenders:
            start = time.monotonic()
            for finished in range(1, arguments.rounds + 1):
                for who, contender in contenders.items():
                    if (who.startswith(PEERS) and not rig.has_peers) or row.setdefault(who, Cell()).failure:
                        continue
                    measure_cell(rig, contender, row[who], arguments.timeout)
                    results.save()
                    say("; ".join([f"  {who}: {tables.shown(row[who], case.unit)}", *rig.trial.details]))
                if (time.monotonic() - start) * (finished + 1) / finished > arguments.row_time:
                    break
    except Exception as error:  # noqa: BLE001
        row["set-up"] = Cell(failure=failure_of(error))
        results.save()


def measure_all(rig: Rig, results: Results, arguments: argparse.Namespace) -> bool:
    machine, began = describe_machine(rig), time.monotonic()
    try:
        for name in arguments.rows:
            say(f"== {name}, at {time.monotonic() - began:.0f}s")
            measure_row(rig, name, results, arguments, machine)
    finally:
        # After Ctrl-C, the finished rows are still worth having.
        print(tables.document(results), end="")
    return not tables.problems(results, arguments.rows)


def prepare(rig: Rig, names: list[str]) -> bool:
    is_ready = True
    for name in names:
        try:
            CASES[name].data(rig)
        except FAILURES as error:
            say(f"{name}: {error}")
            is_ready = False
    return is_ready


def run() -> bool:
    arguments = parse_arguments()
    results = Results(arguments.results)
    if arguments.publish:
        publish(results, arguments.publish)
    if arguments.publish or arguments.show:
        print(tables.document(results), end="")
        return True
    if not arguments.inside:
        binary = arguments.binary or session.build("--bin", "warmfs") / "warmfs"
        slowfs = arguments.slowfs or session.build_slowfs(arguments.binary)
        session.restart_inside(f"--binary={binary}", f"--slowfs={slowfs}")
    with session.scratch_directory(arguments.work) as scratch:
        session.isolate_settings(scratch)
        secret = scratch / "secret"
        secret.touch(0o600)
        secret.write_text(secrets.token_hex(32))
        rig = Rig(
            build=Build(WARMFS, arguments.binary),
            baseline=arguments.baseline and Build(BASELINE, arguments.baseline),
            slowfs=arguments.slowfs,
            has_peers=not arguments.no_peers,
            work=arguments.work.resolve(),
            scratch=scratch,
            secret=secret,
            shrink=arguments.shrink,
            extra_flags=arguments.flag,
        )
        # First, so that no row is measured while the disk writes out another's data.
        is_ready = prepare(rig, arguments.rows)
        return is_ready if arguments.prepare else measure_all(rig, results, arguments)


def main() -> NoReturn:
    session.exit_with(run)
