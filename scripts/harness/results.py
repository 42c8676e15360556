"""Measuring contenders in interleaved rounds, and the rows of Markdown that come of it."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .rig import BASELINE, WARMFS, Rig, Trial
from .session import FAILURES, say

LOCAL = "local disk"
BARE = "bare source"
PEERS = {"rclone", "bindfs", "pfio"}

Contenders = Mapping[str, Callable[[], float]]


@dataclass
class Row:
    # The heading of its table.
    table: str
    # By column. A column that no row fills is left out.
    cells: dict[str, str]
    is_valid: bool
    # For the cost per file.
    files_per_s: float | None = None


@dataclass(frozen=True)
class Aim:
    limit: float
    is_ceiling: bool = False

    def verdict(self, value: float) -> str:
        is_met = value <= self.limit if self.is_ceiling else value >= self.limit
        return f"{'at most ' if self.is_ceiling else ''}{self.limit:g}, {'met' if is_met else '**missed**'}"


def at_most(limit: float) -> Aim:
    return Aim(limit, is_ceiling=True)


@dataclass
class Outcome:
    """One contender's measurements."""

    values: list[float] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    has_failed: bool = False

    @property
    def value(self) -> float | None:
        return None if self.has_failed else statistics.median(self.values)

    def counts(self) -> dict[str, float]:
        names = dict.fromkeys(name for trial in self.trials for name in trial.counts)
        trials = self.trials
        return {name: statistics.median(each.counts[name] for each in trials if name in each.counts) for name in names}

    def doubts(self) -> list[str]:
        doubts = [doubt for trial in self.trials for doubt in trial.doubts]
        return ["failed"] if self.has_failed else list(dict.fromkeys(doubts))


def measure(rig: Rig, contenders: Contenders, unit: str, rounds: int | None = None) -> dict[str, Outcome]:
    """A contender that fails drops out, and the others go on."""
    outcomes = {name: Outcome() for name in contenders if rig.has_peers or name not in PEERS}
    names, start = list(outcomes), time.monotonic()
    for turn in range(rounds or rig.rounds):
        if turn and (time.monotonic() - start) * (turn + 1) / turn > rig.row_time_s:
            break
        # Each round has another contender go first.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if outcomes[name].has_failed:
                continue
            trial = rig.begin_trial()
            try:
                value = contenders[name]()
            except FAILURES as error:
                outcomes[name].has_failed = True
                say(f"  {name} failed: {error}")
                continue
            outcomes[name].values.append(value)
            outcomes[name].trials.append(trial)
            counts = [template.format(count) for template, count in trial.counts.items()]
            say("; ".join([f"  {name} {number(value)} {unit}", *counts, *filter(None, trial.details), *trial.doubts]))
    return outcomes


def number(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def problems(outcomes: Mapping[str, Outcome]) -> str:
    doubts = [f"{name}: {doubt}" for name, outcome in outcomes.items() for doubt in outcome.doubts()]
    return f"**not valid**: {'; '.join(doubts)}" if doubts else ""


@dataclass
class Comparison:
    table: str
    title: str
    unit: str
    # Each makes one measurement, from whatever state the others have left.
    contenders: Contenders
    reference: str | None
    # For the ratio to the reference, or for the value itself where there is none.
    aim: Aim | None
    less_is_better: bool = False
    # For some of the trials' counts.
    count_aims: Mapping[str, Aim] = field(default_factory=dict)
    rounds: int | None = None


def compare(rig: Rig, comparison: Comparison) -> Iterator[Row]:
    say(comparison.title)
    outcomes = measure(rig, comparison.contenders, comparison.unit, comparison.rounds)
    against = outcomes.get(comparison.reference or "")
    ours, baseline = outcomes[WARMFS], outcomes.get(BASELINE)

    def ratio(outcome: Outcome) -> float | None:
        return outcome.value / against.value if against and against.value and outcome.value is not None else None

    def ratio_text(outcome: Outcome) -> str:
        return "" if (value := ratio(outcome)) is None else f"{value:.2f}"

    def value_text(outcome: Outcome) -> str:
        return "failed" if outcome.value is None else f"{number(outcome.value)} {comparison.unit}"

    def counts_text(outcome: Outcome, aims: Mapping[str, Aim]) -> Iterable[str]:
        for template, count in outcome.counts().items():
            yield template.format(count) + (f" ({aims[template].verdict(count)})" if template in aims else "")

    judged = ratio(ours) if comparison.reference else ours.value
    is_judged = not ours.doubts() and not (against and against.doubts())
    others = {name: each for name, each in outcomes.items() if name not in (WARMFS, BASELINE, comparison.reference)}
    cells = {
        "Case": comparison.title,
        "warmfs": value_text(ours),
        "Against": f"{comparison.reference}, {number(against.value)}" if against else "",
        "Ratio": ratio_text(ours),
        "Aim": comparison.aim.verdict(judged) if comparison.aim and is_judged and judged is not None else "",
        "Counts": ", ".join(counts_text(ours, comparison.count_aims)),
        "Others": ", ".join(f"{name} {ratio_text(each) or value_text(each)}" for name, each in others.items()),
        "Baseline": ", ".join([value_text(baseline), *counts_text(baseline, {})]) if baseline else "",
        "Gain": gain(ours.value, baseline.value if baseline else None, less_is_better=comparison.less_is_better),
        "Rounds": str(len(ours.values)),
        "Problems": problems(outcomes),
    }
    yield Row(comparison.table, cells, not cells["Problems"], ours.value if comparison.unit == "files/s" else None)


def gain(ours: float | None, baseline: float | None, *, less_is_better: bool = False) -> str:
    """How many times better than the baseline."""
    if not (ours and baseline):
        return ""
    return f"{baseline / ours if less_is_better else ours / baseline:.2f}"
