"""For each batched feature: the time and the memory at ten times the members, and at ten times the rows."""

import argparse
import json
import subprocess
import sys
import warnings
from functools import partial

import jax
import numpy as np

import jaxstat as js
from benchmarks.harness import duration, first_call, warm_seconds
from benchmarks.simulation import logit_generator
from benchmarks.workloads import count_data, logit_data, predictors


def responses(rng, members, n):
    X, Y = count_data(rng, 500, n, 10)
    return partial(js.glm, X, np.resize(Y.astype(np.int16), (members, n)), family="poisson")


def datasets(rng, members, n):
    return partial(js.glm, *logit_data(rng, members, n, 5), family="binomial")


def groups(rng, members, n):
    X, y = logit_data(rng, members * n, 4)
    return partial(js.glm, X, y, family="binomial", by=rng.permutation(members * n) % members)


def bootstrap(rng, members, n):
    return partial(js.bootstrap, js.glm(*logit_data(rng, n, 20), family="binomial"), members, seed=0)


def lm_bootstrap(rng, members, n):
    return partial(js.bootstrap, js.lm(*logit_data(rng, n, 20)), members, seed=0)


def screen(rng, members, n):
    fit = js.glm(*logit_data(rng, n, 9), family="binomial")
    return partial(js.screen, fit, rng.integers(3, size=(n, members), dtype=np.int8))


def lm_screen(rng, members, n):
    return partial(js.screen, js.lm(*logit_data(rng, n, 9)), rng.integers(3, size=(n, members), dtype=np.int8))


def folds(rng, members, n):
    return partial(js.cross_validate, js.glm(*logit_data(rng, n, 10), family="binomial"), members, seed=0)


def pca(rng, members, n):
    return partial(js.pca, predictors(rng, members, n, 8))


def simulate(rng, members, n):
    return partial(js.simulate, logit_generator(n, 3), lambda data: js.glm(*data, family="binomial"), members, seed=0)


FEATURES = {
    build.__name__: (build, members, n)
    for build, members, n in [
        (responses, 3000, 3000),
        (datasets, 10_000, 200),
        (groups, 2000, 200),
        (bootstrap, 2000, 5000),
        (lm_bootstrap, 2000, 5000),
        (screen, 5000, 3000),
        (lm_screen, 10_000, 3000),
        (folds, 200, 10_000),
        (pca, 5000, 200),
        (simulate, 20_000, 100),
    ]
}


def measure(name, members, n):
    """Warm seconds, and the MiB that the first call adds beyond what its result holds."""
    warnings.simplefilter("ignore", js.FitWarning)
    call = FEATURES[name][0](np.random.default_rng(0), int(members), int(n))
    result, _, memory = first_call(call)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(result._arrays[0] if hasattr(result, "nobs") else result))
    return warm_seconds(call, 0.5), memory - held / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(*args.names)))
        return
    print("| Feature | Members x rows | Warm | MiB | 10x members | MiB | 10x rows | MiB |\n" + "| --- " * 8 + "|")
    for name in args.names or FEATURES:
        _, members, n = FEATURES[name]
        command = [sys.executable, "-m", "benchmarks.scaling", "--child", name]
        sizes = ((members, n), (10 * members, n), (members, 10 * n))
        base, *larger = (json.loads(subprocess.check_output([*command, *map(str, size)])) for size in sizes)
        cells = "".join(f" {seconds / base[0]:.1f}x | {memory:.0f} |" for seconds, memory in larger)
        print(f"| `{name}` | {members:,} x {n:,} | {duration(base[0])} | {base[1]:.0f} |{cells}", flush=True)


if __name__ == "__main__":
    main()
