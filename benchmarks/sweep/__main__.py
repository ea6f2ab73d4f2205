"""Time each case beside its peers, one process a case, and print the rows with the worst ratio first."""

import argparse
import json
import subprocess
import sys
import warnings

import numpy as np

import benchmarks.sweep.many
import benchmarks.sweep.multivariate
import benchmarks.sweep.plots
import benchmarks.sweep.regression  # noqa: F401
from benchmarks.harness import duration, measure
from benchmarks.sweep.cases import CASES, Data


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE[:SHAPE]", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        warnings.simplefilter("ignore")
        sys.setrecursionlimit(20_000)  # For patsy, on a formula of 500 terms.
        name, _, only = args.names[0].partition(":")
        build, shapes = CASES[name]
        for shape in [only] if only else shapes:
            workload = build(Data(np.random.default_rng(args.seed), *shapes[shape]))
            print(json.dumps([name, shapes[shape], measure(workload, 0.3)]), flush=True)
        return 0
    rows, failed = [], False
    for name in args.names or CASES:
        command = [sys.executable, "-m", "benchmarks.sweep", name, "--child", f"--seed={args.seed}"]
        child = subprocess.run(command, capture_output=True, text=True)
        for case, (n, p, levels), result in map(json.loads, child.stdout.splitlines()):
            peer, seconds = min(result["peers"].items(), key=lambda item: item[1])
            size, ratio = f"{n:,} x {p}" + f", {levels} levels" * bool(levels), seconds / result["warm"]
            cells = (
                f"`{case}`",
                size,
                duration(result["first"]),
                duration(result["warm"]),
                f"{peer}, {duration(seconds)}",
            )
            rows.append((ratio, f"| {' | '.join(cells)} | {ratio:.{1 + (ratio < 3)}f}x |"))
            print(rows[-1][1], file=sys.stderr, flush=True)
        if child.returncode:
            print(f"{name} failed, or its answers disagree:\n{child.stderr[-1500:]}", file=sys.stderr)
            failed = True
    print("| Case | Input | First call | Warm | Fastest peer, warm | Ratio |\n" + "| --- " * 6 + "|")
    print(*(row for _, row in sorted(rows)), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
