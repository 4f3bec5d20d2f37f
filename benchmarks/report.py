"""The rows of a run, as read from its JSON, in a Markdown table or a plot."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from harness import OURS

Rows = list[dict[str, Any]]


def ratio(row: dict[str, Any]) -> float | None:
    """The fastest peer's time over ours."""
    peers = [timing["seconds"] for name, timing in row["timings"].items() if name != OURS]
    return min(peers) / row["timings"][OURS]["seconds"] if peers else None


def by_name(rows: Rows) -> dict[str, Rows]:
    groups: dict[str, Rows] = {}
    for row in rows:
        groups.setdefault(row["name"], []).append(row)
    return groups


def mean_ratio(variants: Rows) -> float | None:
    ratios = [value for row in variants if (value := ratio(row))]
    return statistics.geometric_mean(ratios) if ratios else None


def table(rows: Rows) -> str:
    lines = [
        "| Benchmark | Ours | GB/s (of copy) | Peak MB | Peers | Ratio | Target |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, variants in by_name(rows).items():
        for row in variants:
            ours, own_ratio = row["timings"][OURS], ratio(row)
            speed = (row["bytes_moved"] or 0) / ours["seconds"]
            peers = [f"{peer} {_time(t)}" for peer, t in row["timings"].items() if peer != OURS]
            peers += [f"{peer}: can't run" for peer in row["unavailable"]]
            cells = [
                ", ".join(filter(None, [name, row["variant"]])),
                _time(ours),
                f"{speed / 1e9:.1f} ({speed / row['copy_bandwidth']:.0%})" if speed else "",
                "" if ours["peak_bytes"] is None else f"{ours['peak_bytes'] / 1e6:.0f}",
                "; ".join(peers),
                f"{own_ratio:.2f}" if own_ratio else "",
                _verdict(variants) if row is variants[-1] else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    reasons = {pair for row in rows for pair in row["unavailable"].items()}
    return "\n".join([*lines, "", *(f"- {peer} can't run: {why}" for peer, why in sorted(reasons))])


def plot(rows: Rows, folder: Path) -> None:
    """ratios.png has a bar for each row with a target, and sweeps.png a line for each sweep."""
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    groups = by_name(rows)
    bars = {n: v for n, v in groups.items() if v[0]["target"] and mean_ratio(v)}
    if bars:
        figure = Figure(figsize=(9, 1 + 0.24 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.barh(list(bars), [mean_ratio(variants) for variants in bars.values()])
        targets = [variants[0]["target"] for variants in bars.values()]
        axes.scatter(targets, range(len(bars)), marker="|", color="black", s=120, label="target")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlabel="fastest peer's time ÷ ours", ylim=(len(bars), -1))
        axes.legend()
        figure.savefig(folder / "ratios.png", dpi=90)
    sweeps = {name: v for name, v in groups.items() if name.startswith("sweep")}
    if sweeps:
        figure = Figure(figsize=(11, 2.8 * ((len(sweeps) + 1) // 2)), layout="constrained")
        for place, (name, variants) in enumerate(sweeps.items(), 1):
            axes = figure.add_subplot((len(sweeps) + 1) // 2, 2, place)
            for who in dict.fromkeys(who for row in variants for who in row["timings"]):
                times = [row["timings"].get(who, {}).get("seconds") for row in variants]
                axes.plot([row["variant"] for row in variants], times, marker="o", label=who)
            axes.set(title=name, yscale="log", ylabel="seconds")
            axes.legend(fontsize="small")
        figure.savefig(folder / "sweeps.png", dpi=90)


def _time(timing: dict[str, float]) -> str:
    seconds = timing["seconds"]
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{digits}f} {unit} ±{timing['spread'] / 2:.0%}"


def _verdict(variants: Rows) -> str:
    target, reached = variants[0]["target"], mean_ratio(variants)
    if not target or not reached:
        return ""
    return f"{target:g}: {'met' if reached >= target else '**missed**'} ({reached:.2f})"
