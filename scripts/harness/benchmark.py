"""The benchmark's command line, and its order of work."""

import argparse
import dataclasses
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import NoReturn

from . import memory, session, tables
from .cases import CASES, PEERS, SMALL_FILE_CASES, WARMFS
from .rig import Rig
from .session import REPOSITORY, TARGET, positive, program_path, say
from .tables import Result

ALL_CASES = [*CASES, "memory"]

DESCRIPTION = f"""\
Measures warmfs beside the bare source, the local disk, rclone, bindfs and pfio, and prints Markdown.

It builds and installs what it needs, becomes root with sudo, and drops the whole machine's page cache
for the cases warm, live, disk, large-disk, trace and fast-source. Run it on an idle machine. It exits 1 if a case
did not measure what it says, but not for a missed target.

cases: {", ".join(ALL_CASES)}"""


def case_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in ALL_CASES]:
        raise argparse.ArgumentTypeError(f"no case {unknown[0]!r}; choose from {', '.join(ALL_CASES)}")
    return text.split(",")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", type=case_names, metavar="CASE[,CASE]", help="run only these cases")
    add("--rounds", type=positive, default=3, metavar="N", help="measurements of each contender (3); memory has one")
    add("--no-peers", action="store_true", help="leave out rclone, bindfs and pfio")
    add("--scale", type=positive, metavar="N", help="run the small-file cases, then again with N times the files")
    add("--work", type=Path, metavar="DIR", help="keep the generated data here between runs; its disk is the local one")
    add("--files", type=positive, default=4000, metavar="N", help="small files (4000)")
    add("--large-mib", type=positive, default=512, metavar="N", help="size of the large file (512)")
    add("--memory-files", type=positive, default=1_000_000, metavar="N", help="files of the memory case (1000000)")
    add("--mount-flag", action="append", default=[], metavar="FLAG", help="as in --mount-flag=--memory-size=0")
    add("--slowfs", type=program_path, metavar="PATH", help="use this slow source instead of building one")
    add("--python", type=Path, default=REPOSITORY / "target/tools/venv/bin/python", help=argparse.SUPPRESS)
    session.add_common_arguments(parser)
    return parser.parse_args()


def set_up(arguments: argparse.Namespace) -> NoReturn:
    """Builds and installs as the user, then starts again as root."""
    has_peers = shutil.which("bindfs") and arguments.python.exists()
    if not Path("/usr/sbin/nginx").exists() or not (arguments.no_peers or has_peers):
        subprocess.run([REPOSITORY / "scripts/setup"], stdout=2, check=True)
    if not (arguments.no_peers or shutil.which("rclone")):
        subprocess.run(session.as_root(["apt-get", "install", "--yes", "rclone"]), stdout=2, check=True)
    binary = arguments.binary or session.build("--bin", "warmfs") / "warmfs"
    beside = binary.parent / "examples/slowfs"
    slowfs = arguments.slowfs or (beside if arguments.binary and beside.exists() else None)
    slowfs = slowfs or session.build("--example", "slowfs") / "examples/slowfs"
    session.restart_inside(f"--binary={binary}", f"--slowfs={slowfs}")


def measure(rig: Rig, name: str, rounds: int, *, is_alone: bool = False) -> Result:
    rig.doubts = []
    start = time.monotonic()
    with CASES[name](rig) as comparison:
        left_out = set() if rig.peer_python else PEERS
        names = [WARMFS] if is_alone else [each for each in comparison.contenders if each not in left_out]
        rates: dict[str, list[float]] = {contender: [] for contender in names}
        without_walk: dict[str, list[float]] = {}
        for turn in range(rounds):
            # Each round has another contender go first.
            for contender in names[turn % len(names) :] + names[: turn % len(names)]:
                rig.details, rig.rate_without_walk = [], None
                rates[contender].append(rate := comparison.contenders[contender]())
                if rig.rate_without_walk:
                    without_walk.setdefault(contender, []).append(rig.rate_without_walk)
                say("; ".join([f"{name}: {contender} {rate:,.0f} {comparison.unit}", *filter(None, rig.details)]))
    say(f"{name}: took {time.monotonic() - start:.0f}s")
    return Result(comparison, rig.files, medians(rates), medians(without_walk), rig.doubts)


def medians(rates: dict[str, list[float]]) -> dict[str, float]:
    return {contender: statistics.median(values) for contender, values in rates.items()}


def measure_all(rig: Rig, arguments: argparse.Namespace) -> bool:
    names = arguments.only or (SMALL_FILE_CASES if arguments.scale else ALL_CASES)
    method = tables.method(rig, arguments.rounds)
    results: dict[str, Result] = {}
    scaled: list[tuple[Result, Result]] = []
    footprints = []
    try:
        for name in names:
            if name == "memory":
                footprints = memory.measure(rig, arguments.memory_files)
            else:
                results[name] = measure(rig, name, arguments.rounds)
        for name, result in results.items():
            if arguments.scale and name in SMALL_FILE_CASES:
                larger = dataclasses.replace(rig, files=rig.files * arguments.scale, peer_python=None)
                scaled.append((result, measure(larger, name, arguments.rounds, is_alone=True)))
    finally:
        # After an error or Ctrl-C, the finished cases are still worth having.
        sections = [
            tables.ratios(list(results.values())) if results else "",
            tables.scaling(scaled) if scaled else "",
            tables.footprints(footprints) if footprints else "",
        ]
        if any(sections):
            print(*filter(None, sections), method, sep="\n", end="")
    return not any(result.doubts for result in [*results.values(), *(larger for _, larger in scaled)])


def run() -> bool:
    arguments = parse_arguments()
    if not arguments.inside:
        set_up(arguments)
    with session.scratch_directory(arguments.work or TARGET) as scratch:
        rig = Rig(
            binary=arguments.binary,
            slowfs=arguments.slowfs,
            peer_python=None if arguments.no_peers else arguments.python,
            work=arguments.work.resolve() if arguments.work else scratch,
            scratch=scratch,
            files=arguments.files,
            large_mebibytes=arguments.large_mib,
            extra_flags=arguments.mount_flag,
        )
        return measure_all(rig, arguments)


def main() -> NoReturn:
    session.exit_with(run)
