"""Saved results as Markdown tables."""

from collections.abc import Iterator, Sequence

from .cases import CASES, GROUPS
from .cases.workloads import BEST_FLAGS, COLD, NO_FLAGS, STATES
from .results import BARE, BASELINE, LOCAL, PEERS, WARMFS, Cell, Results, Row

# Cells by their column. A column that no line fills is left out.
Line = dict[str, str]

# For whoever changes the code, and not published.
WORKING_COLUMNS = ("Aim", "Baseline")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def shown(cell: Cell | None, unit: str, *, with_counts: bool = True) -> str:
    if cell is None:
        return ""
    if cell.value is None:
        return "failed"
    parts = [f"{cell.value:.0f}%" if unit == "%" else f"{number(cell.value)} {unit}"]
    if with_counts:
        parts += [template.format(cell.count(template)) for template in cell.counts]
    return ", ".join(parts) + (" (not valid)" if cell.doubts else "")


def comparison_lines(name: str, row: Row) -> Iterator[Line]:
    case = CASES[name]
    ours, against = row.get(WARMFS), row.get(case.reference or "")
    others = [each for each in row if each not in (WARMFS, BASELINE, case.reference)]
    yield {
        "Case": case.title,
        "warmfs": shown(ours, case.unit),
        "Against": f"{case.reference}: {shown(against, case.unit)}" if against else "",
        "Ratio": f"{ours.value / against.value:.2f}" if ours and ours.value and against and against.value else "",
        "Aim": case.aim,
        "Others": "; ".join(f"{each}: {shown(row[each], case.unit)}" for each in others),
        "Baseline": shown(row.get(BASELINE), case.unit),
    }


def training_lines(name: str, row: Row) -> Iterator[Line]:
    measured = next((cell for contender, cell in row.items() if contender != BASELINE), None)
    yield {
        "Reading from": CASES[name].title,
        "First epoch": shown(measured, "%"),
        "Aim": CASES[name].aim,
        "Baseline": shown(row.get(BASELINE), "%"),
    }


def best_peer(row: Row, state: str) -> str:
    """A peer that has nothing of its own for this state starts cold."""
    cells = {peer: row.get(f"{peer}, {state}") or row.get(f"{peer}, {COLD}") for peer in PEERS}
    times = {peer: cell.value for peer, cell in cells.items() if cell and cell.value}
    if not times:
        return "failed" if any(cells.values()) else ""
    best = min(times, key=times.__getitem__)
    return f"{best}: {shown(cells[best], 's')}"


def workload_lines(name: str, row: Row) -> Iterator[Line]:
    states = dict.fromkeys([COLD, *(each.partition(", ")[2] for each in row if each.startswith(BEST_FLAGS))])
    for state in states:
        is_first = state == COLD
        yield {
            "Workload": CASES[name].title if is_first else "",
            "Job": state,
            "No flags": shown(row.get(f"{NO_FLAGS}, {state}"), "s"),
            "Best flags": shown(row.get(f"{BEST_FLAGS}, {state}"), "s"),
            "Bare source": shown(row.get(BARE), "s") if is_first else "",
            "Local disk": shown(row.get(LOCAL), "s") if is_first else "",
            "Best peer": best_peer(row, state) if state in STATES else "",
            "Baseline": shown(row.get(f"{BASELINE}, {state}"), "s"),
        }


LAYOUTS = {"training": training_lines, "workloads": workload_lines, "environment": workload_lines}


def markdown(lines: Sequence[Line], hidden: Sequence[str]) -> str:
    columns = [name for name in lines[0] if name not in hidden and any(line[name] for line in lines)]
    rows = [columns, ["---"] * len(columns), *([line[name] for name in columns] for line in lines)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def table(results: Results, group: str, hidden: Sequence[str] = ()) -> str:
    """Empty if none of the group's rows has been measured."""
    layout = LAYOUTS.get(group, comparison_lines)
    lines = [line for name in GROUPS[group] if name in results.rows for line in layout(name, results.rows[name])]
    return markdown(lines, hidden) if lines else ""


def problems(results: Results, names: Sequence[str]) -> list[str]:
    cells = [(name, contender, cell) for name in names for contender, cell in results.rows.get(name, {}).items()]
    return [f"{name}, {contender}: {problem}" for name, contender, cell in cells for problem in cell.problems()]


def document(results: Results) -> str:
    sections = [f"## {group}\n\n{text}" for group in GROUPS if (text := table(results, group))]
    if found := problems(results, list(CASES)):
        sections.append("## Problems\n\n" + "".join(f"- {problem}\n" for problem in found))
    return "\n".join(sections)
