"""Draw a plan: how each table is cut, and each rank's cost and memory."""

from __future__ import annotations

from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator

from shardemb.layout.grid import Grid, block_counts, cells, is_replicated, whole
from shardemb.layout.plan import Plan, estimates_of, summary
from shardemb.layout.units import counted

_TABLES_ACROSS = 8
_MOST_TABLES = 48
_COLOURS = [to_hex(colormaps["Set3"](i)) for i in range(12) if i != 8]  # 8 is the replicas' grey
_INK, _HOST = "#333333", "#d9822b"


def draw(plan: Plan, path: Path, memory: int | None = None) -> list[str]:
    """Draw a plan from the planner, and return notes for the user. `memory` is per rank."""
    names, notes = list(plan), []
    if len(names) > _MOST_TABLES:
        names = sorted(names, key=lambda name: -whole(plan[name]).size)[:_MOST_TABLES]
    lines = max(1, -(-len(names) // _TABLES_ACROSS))
    # A `$` in a name must not start a formula. The fixed salt gives an SVG the same ids every time.
    with rc_context({"text.parse_math": False, "svg.hashsalt": "shardemb", "font.size": 9}):
        charts = 6 if plan.offloaded else 4
        figure = Figure(figsize=(14, charts + 0.6 + 1.9 * lines), dpi=110, layout="constrained")
        heading = summary(plan)
        figure.suptitle("\n".join(["     ".join(heading[:3]), *heading[3:]]), fontsize=12)
        halves = figure.add_gridspec(2, 1, height_ratios=[charts, 0.4 + 1.9 * lines])
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        _draw_ranks(top, plan, memory)
        which = "Each table" if len(names) == len(plan) else f"The {len(names)} largest tables"
        bottom.suptitle(f"{which}, rows down and columns across, with the rank of each shard")
        for index, name in enumerate(names):
            axes = bottom.add_subplot(lines, _TABLES_ACROSS, index + 1)
            label = name if len(name) <= 22 else f"{name[:9]}...{name[-10:]}"
            size = "{:,} x {}".format(*whole(plan[name]).shape)
            if plan.offloaded:
                size += "\non the host" if name in plan.offloaded else "\non the device"
            font = _font_for(label + size.replace("\n", "")) if label.isprintable() else None
            if font is None:
                label = ascii(label)
                notes.append(f"no installed font has {name!r}, so it is drawn as {label}")
            axes.set_title(f"{label}\n{size}", fontproperties=font or FontProperties(), size=9)
            _draw_table(axes, plan[name], plan.world_size, name in plan.offloaded)
        figure.savefig(path)
    return notes


def _font_for(text: str) -> FontProperties | None:
    """The default font, or else the plainest installed one, that has every character."""
    fonts = sorted(fontManager.ttflist, key=lambda f: (f.style != "normal", f.weight != 400))
    # The font Last Resort claims every character, but draws only boxes.
    others = (font.fname for font in fonts if not font.name.startswith("Last Resort"))
    for file in (findfont(FontProperties()), *others):
        if all(get_font(file).get_char_index(ord(character)) for character in text):
            return FontProperties(fname=file)
    return None


def _draw_ranks(figure: SubFigure, plan: Plan, limit: int | None) -> None:
    memory, cost, on_host = zip(*estimates_of(plan), strict=True)
    charts = [
        (cost, "modelled cost per step", "s", sum(cost) / len(cost), "mean", "#5b8db8"),
        (memory, "memory", "B", limit, "limit", "#5b8db8"),
        (on_host, "host memory", "B", None, "", _HOST),
    ][: 3 if plan.offloaded else 2]
    *_, lower = every = figure.subplots(len(charts), 1, sharex=True)
    for axes, (values, label, unit, line, meaning, colour) in zip(every, charts, strict=True):
        if plan.world_size <= 128:
            axes.bar(range(plan.world_size), values, color=colour)
        else:  # bars thinner than a pixel would be drawn unevenly
            edges = [rank - 0.5 for rank in range(plan.world_size + 1)]
            axes.stairs(values, edges, fill=True, color=colour)
        if line:
            axes.axhline(line, color=_INK, linestyle="--", linewidth=1)
            axes.text(1.005, line, meaning, va="center", transform=axes.get_yaxis_transform())
        axes.set_ylabel(label)
        axes.yaxis.set_major_formatter(EngFormatter(unit))
        axes.spines[["top", "right"]].set_visible(False)
    lower.set(xlabel="rank", xlim=(-0.6, plan.world_size - 0.4))
    lower.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))


def _draw_table(axes: Axes, grid: Grid, world_size: int, is_offloaded: bool) -> None:
    rows, dim = whole(grid).shape
    axes.set(xticks=[], yticks=[], xlim=(0, 1), ylim=(1, 0))
    if is_offloaded:
        for side in axes.spines.values():
            side.set(color=_HOST, linewidth=3, zorder=5)
    if is_replicated(grid) or not rows * dim:
        axes.set_facecolor("#e6e6e6")
        axes.text(0.5, 0.5, "replicated" if rows * dim else "empty", ha="center", va="center")
        return
    unlabelled = False
    for (down, across), owner, _, _ in cells(grid, world_size):
        x, width = across.start / dim, len(across) / dim
        y, height = down.start / rows, len(down) / rows
        colour = _COLOURS[owner % len(_COLOURS)]
        axes.add_patch(Rectangle((x, y), width, height, fc=colour, ec=_INK, linewidth=0.4))
        if height > 0.06 and width > 0.038 * len(str(owner)):
            size = 9 if min(width, height) > 0.2 else 6
            axes.text(
                x + width / 2, y + height / 2, str(owner), ha="center", va="center", size=size
            )
        else:
            unlabelled = True
    if unlabelled:
        row_blocks, column_blocks = block_counts(grid)
        axes.set_xlabel(counted(row_blocks * column_blocks, "shard"))
