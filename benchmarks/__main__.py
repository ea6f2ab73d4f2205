"""Run each workload in a process of its own, beside its peers, and print one row for each."""

import argparse
import json
import subprocess
import sys

import numpy as np

import benchmarks.linear
import benchmarks.multivariate
import benchmarks.selection
import benchmarks.simulation  # noqa: F401
from benchmarks.harness import duration, measure
from benchmarks.workloads import WORKLOADS

ROW = "{:<20} {:>10} {:>10} {:>9}  {:<13} {:>10} {:>7} {:>6} {:>5} {:>12}  {}"


def main() -> int:
    listing = "\n".join(f"  {name:<20} {entry.build.__doc__}" for name, entry in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"workloads:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="all of them by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size by this")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if args.child:
        build = WORKLOADS[args.names[0]].build
        print(json.dumps(measure(build(np.random.default_rng(args.seed), lambda n: max(round(n * args.scale), 3)))))
        return 0

    titles = ("first call", "warm", "peak MiB", "fastest peer", "warm", "ratio", "floor", "goal", "first ratio")
    print(ROW.format("workload", *titles, ""))
    failed = False
    for name in args.names or WORKLOADS:
        command = [sys.executable, "-m", "benchmarks", name, "--child", f"--seed={args.seed}", f"--scale={args.scale}"]
        child = subprocess.run(command, capture_output=True, text=True)
        if child.returncode:
            print(f"{name} failed, or its answers disagree:\n{child.stderr}")
            failed = True
            continue
        result, entry = json.loads(child.stdout.splitlines()[-1]), WORKLOADS[name]
        notes = [f"{peer} not found" for peer in result["absent"]]
        comparison, first_ratio = ["-"] * 3, "-"
        if result["peers"]:
            peer, seconds = min(result["peers"].items(), key=lambda item: item[1])
            comparison = [peer, duration(seconds), f"{seconds / result['warm']:.2f}x"]
            first_ratio = f"{min(result['peers_first'].values()) / result['first']:.2f}x"
            notes += ["BELOW THE FLOOR"] * (seconds / result["warm"] < (entry.floor or 0))
        ours = [duration(result["first"]), duration(result["warm"]), f"{result['memory']:.0f}"]
        targets = entry.floor or "", entry.goal or ""
        print(ROW.format(name, *ours, *comparison, *targets, first_ratio, "; ".join(notes)), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
