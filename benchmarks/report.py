"""Records the machine, and writes results as tables, JSON and a chart."""

import json
import os
import platform
import re
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PACKAGES = "torch torchvision torchdata optree lightning accelerate tensordict spdl grain"
_HARDWARE = {
    "cpu": "Measured on the CPU.",
    "gpu": "Measured on the GPU, until the copies end.",
    "simulator": "Host time on the CUDA simulator, whose driver costs nothing. Not GPU times.",
}
_LEGEND = (
    "Speed-up is the fastest peer's time over the first column's. The floor is not a peer. "
    "A blank means that the peer leaves tensors behind, or cannot take that batch."
)
_CHARTS = {"hand_off": "torch", "already_there": "by hand", "upload": "by hand"}


def machine() -> dict[str, Any]:
    import torch

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "CPU": f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "GPU": torch.cuda.get_device_name(0) if torch.cuda.is_available() else None,
        "Python": platform.python_version(),
        **{name: version(name) for name in _PACKAGES.split() if find_spec(name)},
    }


def can_simulate() -> bool:
    import torch

    return bool(torch.version.cuda and shutil.which("g++"))


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def write(results: dict[str, Any], folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    about = "; ".join(f"{key}: {value or 'none'}" for key, value in results["machine"].items())
    tables = [_table(section) for section in results["sections"].values()]
    (folder / "results.md").write_text(
        "\n\n".join(["# Benchmark results", f"{about}.", _LEGEND, *tables]) + "\n"
    )
    if find_spec("matplotlib"):
        _chart(results, folder / "chart.png")
    else:
        print("No chart: matplotlib is not installed.")


def _table(section: dict[str, Any]) -> str:
    rows = section["rows"]
    names = list(dict.fromkeys(name for row in rows for name in row["seconds"]))
    names.sort(key=lambda name: name == "floor")
    notes = list(dict.fromkeys(name for row in rows for name in row["notes"]))
    lines = [
        ["Time per batch", *names, "Speed-up", *notes],
        ["---", *["--:"] * (len(names + notes) + 1)],
    ]
    for row in rows:
        ours, *_ = row["seconds"].values()
        others = {n: t for n, t in row["seconds"].items() if n not in (names[0], "floor")}
        peers = [t for name, t in others.items() if not name.startswith("pinproto")]
        times = [duration(row["seconds"][name]) if name in row["seconds"] else "" for name in names]
        ratio = f"**{min(peers) / ours:.2f}x**" if peers else ""
        lines.append([row["workload"], *times, ratio, *(row["notes"].get(n, "") for n in notes)])
    if len(names) == 1:  # nothing to compare with
        lines = [line[:2] for line in lines]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"## {section['title']}\n\n{_HARDWARE[section['hardware']]}\n\n{table}"


def _chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    sections = {
        n: s
        for n, s in results["sections"].items()
        if n in _CHARTS and s["hardware"] != "simulator"
    }
    if not sections:
        return
    figure = Figure((5.5 * len(sections), 4.4), layout="constrained")
    for axes, (name, section) in zip(
        figure.subplots(1, len(sections), squeeze=False)[0], sections.items(), strict=True
    ):
        rows, baseline = section["rows"][:6], _CHARTS[name]
        others = [
            {k: t for k, t in r["seconds"].items() if k not in ("pinproto", "floor", baseline)}
            for r in rows
        ]
        peers = {name for times in others for name in times}
        series = {
            "pinproto": ([r["seconds"]["pinproto"] for r in rows], "#1f6feb"),
            (min(peers) if len(peers) == 1 else "fastest library"): (
                [min(t.values(), default=0) for t in others],
                "#b0b7c0",
            ),
        }
        for offset, (label, (times, colour)) in enumerate(series.items()):
            ratios = [
                r["seconds"][baseline] / t if t else 0 for r, t in zip(rows, times, strict=True)
            ]
            bars = axes.barh(
                [i + 0.38 * offset for i in range(len(rows))],
                ratios,
                0.36,
                label=label,
                color=colour,
            )
            axes.bar_label(
                bars,
                [f"{ratio:.1f}x" if ratio else "" for ratio in ratios],
                padding=3,
                fontsize=9,
                bbox={"color": "white", "pad": 0.5},
            )
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_yticks([i + 0.19 for i in range(len(rows))], [row["workload"] for row in rows])
        over = "torch's DataLoader" if baseline == "torch" else "a hand-written recursion"
        axes.set(title=section["title"].replace("`", ""), xlabel=f"Speed-up over {over}")
        axes.invert_yaxis()
        axes.margins(x=0.14)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
    about = results["machine"]
    figure.suptitle(
        f"{about['CPU']}, {about['GPU'] or 'no GPU'}, torch {about['torch']}", fontsize=9
    )
    figure.savefig(path, dpi=130)
