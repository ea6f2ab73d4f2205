"""The workloads of median regression, diagnostics and several responses."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import jaxstat as js
from benchmarks import peers
from benchmarks.harness import Workload, agree
from benchmarks.workloads import answer, predictors, workload

same = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-10)


def heavy_tailed(rng: np.random.Generator, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    X = predictors(rng, n, p)
    return X, X @ rng.standard_normal(p) + rng.standard_t(3, n)


def _lad(rng: np.random.Generator, n: int, p: int, method: str, repeats: int = 1) -> Workload:
    X, y = heavy_tailed(rng, n, p)
    code = f"Z <- cbind(1, X); for (i in 1:{repeats}) b <- rq.fit(Z, y, method = '{method}')$coefficients; b"
    return Workload(
        lambda: [answer(js.quantreg(X, y)) for _ in range(repeats)][-1],
        {f"R {method}": partial(peers.in_r, code, X, y, ("quantreg",))},
        lambda ours, theirs: agree(ours, (theirs, None)),
    )


@workload(4, 8)
def lad(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """median regression, 100,000 x 20"""
    return _lad(rng, size(100_000), size(20), "fn")


@workload()
def lad_pfn(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`lad`, beside R's preprocessing method"""
    return _lad(rng, size(100_000), size(20), "pfn")


@workload()
def lad_small(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """100 median regressions of 500 x 5, one at a time, after 400"""
    return replace(_lad(rng, size(500), size(5), "br", 100), earlier_calls=3)


@workload(2)
def lad_bootstrap(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """median regression, 500 x 5, 2,000 resamples"""
    (X, y), reps = heavy_tailed(rng, size(500), size(5)), size(2000)
    code = f"apply(boot.rq(cbind(1, X), y, R = {reps})$B, 2, sd)"
    return Workload(
        lambda: js.bootstrap(js.quantreg(X, y), reps, seed=1).se,
        {"R boot.rq": partial(peers.in_r, code, X, y, ("quantreg",))},
        partial(np.testing.assert_allclose, rtol=6 / np.sqrt(reps)),
    )


@workload(2)
def diagnostics(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """least squares with leverage, standardized residuals and Cook's distance, 200,000 x 20"""
    X, y = heavy_tailed(rng, size(200_000), size(20))

    def ours() -> tuple[np.ndarray, ...]:
        fit = js.lm(X, y)
        return fit.leverage, fit.residuals("standardized"), fit.cooks_distance

    return Workload(ours, {"statsmodels": partial(peers.statsmodels_diagnostics, X, y)}, same)


@workload(2)
def manova(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """MANOVA of 5 responses on a factor and 5 slopes, 200,000 rows"""
    n = size(200_000)
    frame = pd.DataFrame(predictors(rng, n, 10), columns=list("abcdevwxyz")).assign(g=rng.choice(list("pqrst"), n))
    formula = "v + w + x + y + z ~ g + a + b + c + d + e"
    return Workload(
        lambda: js.anova(js.mlm(formula, frame)).wilks.to_numpy(),
        {"statsmodels": partial(peers.statsmodels_manova, formula, frame)},
        same,
    )
