"""The benchmark's command line, and its order of work."""

import argparse
import dataclasses
import math
import os
import shutil
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from . import servers, session, tables
from .cases import CASES, GROUPS, SMALL_FILE_CASES
from .results import Row
from .rig import BASELINE, WARMFS, Build, Rig
from .session import FAILURES, REPOSITORY, TARGET, TOOLS, TOOLS_PYTHON, OvertimeError, positive, program_path, say

CASE_LIST = "\n".join(f"  {group}: {', '.join(cases)}" for group, cases in GROUPS.items())

DESCRIPTION = f"""\
Measures warmfs beside the bare source, the local disk, rclone, bindfs and pfio, and prints Markdown.

It builds and installs what it needs, becomes root with sudo, and drops the whole machine's page cache
for the cases warm, live, disk, large-disk, trace and fast-source. Run it on an idle machine. It exits 1 if a case
failed or did not measure what it says, but not for a missed aim. The other cases still run.

groups, and their cases:
{CASE_LIST}"""


def case_names(text: str) -> list[str]:
    names = [case for name in text.split(",") for case in GROUPS.get(name, [name])]
    if unknown := [name for name in names if name not in CASES]:
        raise argparse.ArgumentTypeError(f"no case or group {unknown[0]!r}; --help lists them")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", type=case_names, metavar="NAME,...", help="run only these cases or groups, in this order")
    add("--skip", type=case_names, default=[], metavar="NAME,...", help="leave out these cases or groups")
    add("--baseline", type=program_path, metavar="PATH", help="measure this warmfs too, and give the gain over it")
    add("--no-peers", action="store_true", help="leave out rclone, bindfs and pfio")
    add("--rounds", type=positive, default=3, metavar="N", help="measurements of each contender (3)")
    add("--row-time", type=positive, metavar="SECONDS", help="begin no further round that would make a row take longer")
    add("--baseline-time", type=positive, metavar="SECONDS", help="cut the baseline's cold epochs short, and say so")
    add("--timeout", type=positive, default=3600, metavar="SECONDS", help="give a case up after this long (3600)")
    add("--prepare", action="store_true", help="install and generate what the cases need, and measure nothing")
    add("--scale", type=positive, metavar="N", help="run the small-file cases, then again with N times the files")
    add("--shrink", type=positive, default=1, metavar="N", help="divide all the data by N, to try a case out")
    add("--files", type=positive, default=4000, metavar="N", help="small files of the speed group (4000)")
    add("--large-mib", type=positive, default=512, metavar="N", help="size of the large file (512)")
    add("--memory-files", type=positive, default=1_000_000, metavar="N", help="files of the memory case (1000000)")
    add("--mount-flag", action="append", default=[], metavar="FLAG", help="as in --mount-flag=--memory-size=0")
    add(
        "--work",
        type=Path,
        default=TOOLS / "benchmark",
        metavar="DIR",
        help="where the 7 GB of data are kept; its disk is the local one (target/tools/benchmark)",
    )
    add(
        "--output",
        type=Path,
        default=TARGET / "benchmark.md",
        metavar="FILE",
        help="also has the tables, after each case (target/benchmark.md)",
    )
    add(
        "--plot",
        type=Path,
        default=REPOSITORY / "docs/utilisation.png",
        metavar="FILE",
        help="the training case's plot (docs/utilisation.png)",
    )
    add("--slowfs", type=program_path, metavar="PATH", help="use this slow source instead of building one")
    session.add_common_arguments(parser)
    arguments = parser.parse_args()
    chosen = arguments.only or (SMALL_FILE_CASES if arguments.scale else CASES)
    arguments.cases = [name for name in dict.fromkeys(chosen) if name not in arguments.skip]
    return arguments


def set_up(arguments: argparse.Namespace) -> NoReturn:
    """Builds and installs as the user, then starts again as root."""
    has_peers = shutil.which("bindfs") and TOOLS_PYTHON.exists()
    if not servers.ECHO_MODULE.exists() or not (arguments.no_peers or has_peers):
        session.install("test")
    parts = {part for name in arguments.cases for part in CASES[name].installs}
    if parts := parts - {"rclone"} if arguments.no_peers else parts:
        session.install(*sorted(parts))
    binary = arguments.binary or session.build("--bin", "warmfs") / "warmfs"
    slowfs = arguments.slowfs or session.build_slowfs(arguments.binary)
    session.restart_inside(f"--binary={binary}", f"--slowfs={slowfs}")


def rows_of(rig: Rig, name: str, timeout_s: int) -> list[Row]:
    """Whatever goes wrong, the rows so far are kept and the next case runs."""
    say(f"== {name}")
    start = time.monotonic()
    rig.loaded.clear()
    rows = []
    try:
        with session.time_limit(timeout_s):
            for row in CASES[name].run(rig):
                rows.append(row)  # noqa: PERF402
    except Exception as error:  # noqa: BLE001
        say(str(error) if isinstance(error, (*FAILURES, OvertimeError)) else traceback.format_exc())
        rows.append(Row("Failed", {"Case": name, "Why": str(error).partition("\n")[0] or repr(error)}, is_valid=False))
    say(f"== {name} took {time.monotonic() - start:.0f}s")
    return rows


def all_rows(rig: Rig, arguments: argparse.Namespace) -> Iterator[Row]:
    for name in arguments.cases:
        for row in rows_of(rig, name, arguments.timeout):
            yield row
            if arguments.scale and name in SMALL_FILE_CASES and row.files_per_s:
                larger = dataclasses.replace(rig, files=rig.files * arguments.scale, has_peers=False, baseline=None)
                for scaled in rows_of(larger, name, arguments.timeout):
                    yield (
                        tables.cost_per_file(row, scaled, rig.files, arguments.scale) if scaled.files_per_s else scaled
                    )


def measure_all(rig: Rig, arguments: argparse.Namespace) -> bool:
    method, rows = tables.method(rig), []
    try:
        for row in all_rows(rig, arguments):
            rows.append(row)
            arguments.output.write_text(tables.document(rows, method))
    finally:
        # After Ctrl-C, the finished cases are still worth having.
        if rows:
            print(tables.document(rows, method), end="")
    return all(row.is_valid for row in rows)


def run() -> bool:
    arguments = parse_arguments()
    if not arguments.inside:
        set_up(arguments)
    # The servers are all on loopback.
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with session.scratch_directory(arguments.work) as scratch:
        rig = Rig(
            build=Build(WARMFS, arguments.binary),
            baseline=arguments.baseline and Build(BASELINE, arguments.baseline),
            slowfs=arguments.slowfs,
            has_peers=not arguments.no_peers,
            work=arguments.work.resolve(),
            scratch=scratch,
            plot=arguments.plot,
            files=max(1, arguments.files // arguments.shrink),
            large_mebibytes=max(2, arguments.large_mib // arguments.shrink),
            memory_files=max(10, arguments.memory_files // arguments.shrink),
            shrink=arguments.shrink,
            rounds=arguments.rounds,
            row_time_s=arguments.row_time or math.inf,
            baseline_time_s=arguments.baseline_time,
            extra_flags=arguments.mount_flag,
        )
        # First, so that no case is measured while the disk writes out another's data.
        for name in arguments.cases:
            CASES[name].data(rig)
        return arguments.prepare or measure_all(rig, arguments)


def main() -> NoReturn:
    session.exit_with(run)
