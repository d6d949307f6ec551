"""Tables and the plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FSDP_MEMORY, FSDP_STEP = "FSDP2 on 4 ranks: peak memory", "FSDP2 step"
CHECKPOINTING = "activation checkpointing: peak memory"
GENERATE, PREDICT = "model.generate", "Trainer.predict, 100 batches: compiles after the third"

_COLOURS = {"xlax": "#0072b2", "xla": "#d55e00", "gloo": "#009e73", "mesh_reduce": "#cc79a7"}


def target(work: str, peer: str, ours: float, theirs: float, limit: float, unit: str = "s") -> Row:
    return {
        "call": work,
        "peer": peer,
        "ours": ours,
        "theirs": theirs,
        "limit": limit,
        "unit": unit,
    }


def is_wrong(row: Row) -> bool:
    return row.get("backend") == "xlax" and not row["right"]


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024 or unit == "MiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}"


def _table(header: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, line)) for line in [header, *lines]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def target_table(rows: Sequence[Row]) -> str:
    def amount(row: Row, side: str) -> str:
        if row["unit"] == "s":
            return f"{row[side] * 1e3:.2f} ms"
        return size_text(row[side]) if row["unit"] == "B" else f"{row[side]:g}"

    lines = [
        [
            *(row["call"], row["peer"], amount(row, "ours"), amount(row, "theirs")),
            *(f"{row['ours'] / row['theirs']:.3f}", row["limit"]),
            "holds" if row["ours"] <= row["limit"] * row["theirs"] else "MISSED",
        ]
        for row in rows
    ]
    return _table(["work", "peer", "xlax", "peer's", "ratio", "limit", ""], lines)


def sweep_table(rows: Sequence[Row]) -> str:
    header = ["call", "ranks", "size", "backend", "ms", "algbw GB/s", "busbw GB/s", "first ms"]
    lines = [
        [
            *(row["call"], row["ranks"], size_text(row["bytes"]), row["backend"]),
            *(f"{row['seconds'] * 1e3:.2f}", f"{row['algbw']:.3f}", f"{row['busbw']:.3f}"),
            *(f"{row['first_seconds'] * 1e3:.0f}", row["compiles"], row["executions"]),
            *(size_text(row["peak_bytes"]), "right" if row["right"] else "WRONG"),
        ]
        for row in rows
    ]
    return _table([*header, "compiles", "executions", "peak memory", "values"], lines)


def plot(rows: Sequence[Row], device: str, path: Path) -> str:
    """Latency against size, a panel for each call and rank count. Returns what to tell the user."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "No plot was drawn; run `pip install matplotlib` to get one."
    calls, counts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("call", "ranks"))
    figure = Figure((2.3 * len(calls) + 1.5, 2.3 * len(counts) + 0.9), layout="constrained")
    panels = figure.subplots(len(counts), len(calls), sharex=True, sharey=True, squeeze=False)
    drawn = {}
    for count, line in zip(counts, panels, strict=True):
        line[0].set_ylabel(f"{count} ranks, ms")
        for call, panel in zip(calls, line, strict=True):
            for backend, colour in _COLOURS.items():
                key = call, count, backend
                if found := [r for r in rows if (r["call"], r["ranks"], r["backend"]) == key]:
                    x, y = [r["bytes"] for r in found], [r["seconds"] * 1e3 for r in found]
                    [drawn[backend]] = panel.loglog(x, y, ".-", color=colour)
            panel.grid(alpha=0.3)
    for call, top, bottom in zip(calls, panels[0], panels[-1], strict=True):
        top.set_title(call, fontsize=10)
        bottom.set_xlabel("bytes")
    figure.suptitle(f"Time until the result is ready, on {device} (lower is better)")
    figure.legend(drawn.values(), drawn.keys(), loc="outside lower center", ncols=len(drawn))
    figure.savefig(path, dpi=80, metadata={"version": "1"})
    return f"Wrote {path}"
