"""Runs the benchmarks, and writes results.md, results.json and chart.png."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

from . import report

# Name: module, whether it needs CUDA, title.
SECTIONS = {
    "hand_off": ("loading", False, "Worker to main process, with one worker"),
    "more_workers": ("loading", False, "Worker to main process, with more workers"),
    "hard_cases": ("loading", False, "The loader's hard cases"),
    "end_to_end": ("loading", False, "With JPEG decoding and transforms"),
    "slow_samples": ("scheduling", False, "Slow samples"),
    "short_epochs": ("scheduling", False, "Short epochs with persistent workers"),
    "exactness": ("scheduling", False, "The cost of seeds, states and statistics"),
    "already_there": ("moving", False, "`to`, batch already on its device"),
    "collating": ("batching", False, "`collate`"),
    "cutting": ("batching", False, "`uncollate`, `select`, `microbatches` and `concat`"),
    "flat_graphs": ("batching", False, "Small graphs with `Flat` fields, through the loader"),
    "importing": ("loading", False, "Import"),
    "upload": ("moving", True, "`to`, host to GPU"),
    "download": ("moving", True, "`to`, GPU to host"),
    "few_tensors": ("moving", True, "`to`, one to three tensors"),
    "pinning": ("moving", True, "`pin_memory`"),
    "adapters": ("adapters", True, "Adapters"),
    "loader_to_gpu": ("loading", True, "The loader with a CUDA target"),
    "prefetching": ("loading", True, "`prefetch`, with no training step to overlap"),
    "nodes": ("loading", True, "Nodes"),
    "thresholds": ("moving", True, "Coalescing thresholds"),
}
_CUDA = "PINPROTO_BENCH_CUDA"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    parser.add_argument(
        "--seconds", type=float, default=0.15, help="the unit of time per contender"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    if args.child:
        return _measure(args.sections, args.seconds, args.out)

    started = time.monotonic()
    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": report.machine(), "sections": {}}
    cuda = "gpu" if results["machine"]["GPU"] else "simulator" if report.can_simulate() else None
    # One process each: the simulator must load before torch, and CPU rows must not see CUDA.
    for hardware in filter(None, ("cpu", cuda)):
        names = [n for n in args.sections or SECTIONS if SECTIONS[n][1] == (hardware != "cpu")]
        if names:
            part = args.out / "part.json"
            command = [sys.executable, "-m", "benchmarks", "--child", *names, "--out", str(part)]
            env = os.environ | {_CUDA: hardware}
            command += ["--seconds", str(args.seconds)]
            # Some peers write pages of harmless tracebacks.
            done = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(done.stderr[-5000:])
            results["sections"] |= json.loads(part.read_text())
            part.unlink()
    report.write(results, args.out)
    print(f"Wrote {args.out} in {time.monotonic() - started:.0f} s")


def _measure(names: list[str], seconds: float, out: Path) -> None:
    warnings.simplefilter("ignore")
    hardware = os.environ[_CUDA]
    if hardware == "simulator":
        from tests import cudasim

        cudasim.install(kernels=False)
        cudasim.set_schedule("eager")
    sections = {}
    for number, name in enumerate(names, 1):
        module, _, title = SECTIONS[name]
        print(f"[{hardware} {number}/{len(names)}] {title}", flush=True)
        rows = []
        for row in getattr(import_module(f"benchmarks.{module}"), name)(seconds):
            rows.append(dataclasses.asdict(row))
            times = ", ".join(f"{key} {report.duration(t)}" for key, t in row.seconds.items())
            print(f"  {row.workload}: {times}", flush=True)
        sections[name] = {"title": title, "hardware": hardware, "rows": rows}
    out.write_text(json.dumps(sections))


if __name__ == "__main__":
    main()
