"""How often Wald, robust and Firth limits cover a slope in small logistic regressions: a million fits.

python examples/coverage.py [REPLICATES] [FIGURE]
"""

import sys
import warnings

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

SIZES, SLOPES = [20, 40, 80], [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0]
METHODS = {
    "Wald": lambda data: js.glm(*data, family="binomial"),
    "robust (HC0)": lambda data: js.glm(*data, family="binomial", cov="HC0"),
    "Firth": lambda data: js.glm(*data, family="binomial", firth=True),
}


def generate(key, n, slope):
    for_x, for_y = jax.random.split(key)
    X = jax.random.normal(for_x, (n, 2))
    return X, jax.random.bernoulli(for_y, jax.nn.sigmoid(-0.5 + slope * X[:, 0]))


def run(reps=16_000, sizes=SIZES):
    # Separated data sets are expected here. The table counts them.
    with warnings.catch_warnings(action="ignore", category=js.FitWarning):
        grid = {"n": sizes, "slope": SLOPES}
        return js.simulate(generate, METHODS, reps, grid=grid, seed=1, truth=lambda slope: [-0.5, slope, 0])


def draw(study):
    table = study.table().query("term == 'x0'")
    figure, axes = plt.subplots(2, table.n.nunique(), figsize=(9, 5), sharex=True, sharey="row", squeeze=False)
    for (n, part), (top, bottom) in zip(table.groupby("n"), axes.T, strict=True):
        top.axhline(0.95, color="0.7")
        for method, line in part.groupby("method", sort=False):
            top.errorbar(line.slope, line.coverage, 2 * line.coverage_mcse, marker=".", label=method)
        wald = part[part.method == "Wald"]
        bottom.plot(wald.slope, wald.n_separated / (wald.n_ok + wald.n_separated), marker=".")
        top.set_title(f"n = {n}")
        bottom.set_xlabel("true slope")
    axes[0, 0].set_ylabel("coverage, where finite")
    axes[1, 0].set_ylabel("share separated")
    axes[0, -1].legend()
    figure.tight_layout()
    return figure


if __name__ == "__main__":
    study = run(*map(int, sys.argv[1:2]))
    print(study.select(slope=2.0), f"{np.size(study.status):,} fits in all", sep="\n")
    draw(study).savefig(sys.argv[2] if sys.argv[2:] else "coverage.png", dpi=90)
