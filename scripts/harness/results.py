"""Measurements, and the file that keeps them. A row that is measured again replaces only itself."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

WARMFS = "warmfs"
BASELINE = "baseline"
LOCAL = "local disk"
BARE = "bare source"
PEERS = ("rclone", "pfio", "squashfuse", "bindfs")

# What a measurement may count besides its figure, each by the template that shows it.
SENT = "{:,.0f} MB"
STATS = "{:,.0f} stats"
COPIES = "{:.2f} copies"


@dataclass
class Cell:
    """One contender's measurements, one for each round."""

    values: list[float] = field(default_factory=list)
    counts: dict[str, list[float]] = field(default_factory=dict)
    # Ways in which it did not measure what it says.
    doubts: list[str] = field(default_factory=list)
    failure: str = ""

    @property
    def value(self) -> float | None:
        return statistics.median(self.values) if self.values and not self.failure else None

    def count(self, template: str) -> float | None:
        return statistics.median(self.counts[template]) if template in self.counts else None

    def problems(self) -> list[str]:
        return [self.failure] if self.failure else list(dict.fromkeys(self.doubts))


Row = dict[str, Cell]


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        saved = json.loads(path.read_text()) if path.exists() else {"rows": {}, "machines": {}}
        self.rows: dict[str, Row] = {
            name: {contender: Cell(**cell) for contender, cell in row.items()} for name, row in saved["rows"].items()
        }
        # What each row was measured on.
        self.machines: dict[str, str] = saved["machines"]

    def begin(self, name: str, machine: str) -> Row:
        self.rows[name], self.machines[name] = {}, machine
        return self.rows[name]

    def save(self) -> None:
        rows = {name: {contender: asdict(cell) for contender, cell in row.items()} for name, row in self.rows.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.path.with_name(self.path.name + ".new")
        temporary.write_text(json.dumps({"rows": rows, "machines": self.machines}, indent=1))
        temporary.replace(self.path)
