"""The workloads of model selection. A quarter of the candidates have an effect."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import jaxstat as js
from benchmarks import peers
from benchmarks.harness import Workload
from benchmarks.workloads import answer, logit_data, predictors, workload

same = partial(np.testing.assert_allclose, rtol=1e-7)
STEP = "AIC(step({}, reformulate(names(d)[-ncol(d)]), trace = 0))"


def sparse_data(rng: np.random.Generator, n: int, p: int, family: str | None) -> tuple[np.ndarray, np.ndarray]:
    X, effects = predictors(rng, n, p), rng.choice([-1, 1], p) * rng.uniform(0.1, 0.5, p)
    eta = X @ np.where(rng.permutation(p) < p / 4, effects, 0)
    return X, eta + rng.standard_normal(n) if family is None else (rng.logistic(size=n) < eta).astype(float)


def search(function: Callable, X: np.ndarray, y: np.ndarray, family: str | None) -> Callable[[], Any]:
    names = [f"x{j}" for j in range(X.shape[1])]
    return partial(function, "y ~ " + " + ".join(names), pd.DataFrame(X, columns=names).assign(y=y), family=family)


@workload(20, 50)
def stepwise(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """logit, 5,000 rows, 40 candidates, AIC"""
    X, y = sparse_data(rng, size(5000), size(40), "binomial")
    ours, code = search(js.stepwise, X, y, "binomial"), STEP.format("glm(y ~ 1, binomial, d)")
    return Workload(lambda: ours().fit.aic, {"R step": partial(peers.in_r, code, X, y)}, same)


@workload(2)
def lm_stepwise(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """least squares, 5,000 rows, 40 candidates, AIC"""
    X, y = sparse_data(rng, size(5000), size(40), None)
    ours, code = search(js.stepwise, X, y, None), STEP.format("lm(y ~ 1, d)")
    return Workload(lambda: ours().fit.aic, {"R step": partial(peers.in_r, code, X, y)}, same)


@workload(15, 100)
def subsets(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """least squares, 1,000 rows, 40 candidates, best of each size"""
    return _subsets(*sparse_data(rng, size(1000), size(40), None))


@workload()
def subsets_easy(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`subsets`, where the first ten columns have equal effects, which suits leaps"""
    X = predictors(rng, size(1000), size(40))
    return _subsets(X, 0.3 * X[:, :10].sum(1) + rng.standard_normal(len(X)))


def _subsets(X: np.ndarray, y: np.ndarray) -> Workload:
    ours, code = search(js.best_subsets, X, y, None), "summary(regsubsets(X, y, nvmax = ncol(X)))$rss"
    peer = partial(peers.in_r, code, X, y, ("leaps",))
    return Workload(lambda: ours().table().rss.to_numpy()[1:], {"R leaps": peer}, same)


def _logit_subsets(rng: np.random.Generator, n: int, p: int) -> Workload:
    """The peer only enumerates the subsets of the first 14 columns, so the best of each size can be no worse."""
    X, y = sparse_data(rng, n, p, "binomial")
    ours = search(js.best_subsets, X, y, "binomial")
    code = """Z <- cbind(1, X); f <- binomial(); bits <- 2^(1:ncol(X) - 1)
        min(sapply(0:(2^ncol(X) - 1), function(i) glm.fit(Z[, c(TRUE, bitwAnd(i, bits) > 0), drop = FALSE], y,
        family = f)$aic))"""
    return Workload(
        lambda: ours().table().aic.min(),
        {"R, 14 of them": partial(peers.in_r, code, X[:, :14], y)},
        lambda ours, theirs: np.testing.assert_array_less(ours, theirs + 1e-6),
    )


@workload(2)
def logit_subsets(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """logit, 1,000 rows, 30 candidates, best of each size"""
    return _logit_subsets(rng, size(1000), size(30))


@workload()
def logit_subsets_40(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """logit, 1,000 rows, 40 candidates, best of each size"""
    return _logit_subsets(rng, size(1000), size(40))


@workload(8, 25)
def screen(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """10,000 columns added in turn to a 3,000 x 9 logit"""
    X, y = logit_data(rng, size(3000), size(9))
    G = 0.3 * X[:, :1] + rng.standard_normal((len(X), size(10_000)))
    return Workload(
        lambda: answer(js.screen(js.glm(X, y, family="binomial"), G)),
        {"statsmodels": partial(peers.statsmodels_screen, X, y, G)},
    )


@workload(2)
def lm_screen(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """20,000 int8 columns added in turn to a 3,000 x 9 least-squares fit"""
    X, y = sparse_data(rng, size(3000), size(9), None)
    G = rng.integers(3, size=(len(X), size(20_000)), dtype=np.int8)
    return Workload(lambda: answer(js.screen(js.lm(X, y), G)), {"NumPy": partial(peers.numpy_screen, X, y, G)})


def _folds(rng: np.random.Generator, n: int, p: int, family: str) -> Workload:
    X, y = sparse_data(rng, n, p, None if family == "gaussian" else family)
    folds = rng.permutation(n) % 10
    return Workload(
        lambda: js.cross_validate(js.glm(X, y, family=family), folds).loss,
        {"scikit-learn": partial(peers.sklearn_folds, family, X, y, folds)},
        same,
    )


@workload(2)
def folds(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """10-fold cross-validation of a logit, 100,000 x 20"""
    return _folds(rng, size(100_000), size(20), "binomial")


@workload(2)
def lm_folds(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """10-fold cross-validation of least squares, 100,000 x 20"""
    return _folds(rng, size(100_000), size(20), "gaussian")
