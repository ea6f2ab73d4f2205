"""The workloads of principal components, classification and clustering. The peer is scikit-learn, or SciPy."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxstat as js
from benchmarks import peers
from benchmarks.harness import Call, Workload
from benchmarks.workloads import predictors, workload

same = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-9)
similar = partial(np.testing.assert_allclose, atol=0.03)
"""scikit-learn divides its covariances by other numbers."""


def classes(rng: np.random.Generator, g: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    labels = rng.integers(g, size=shape[:-1])
    X = predictors(rng, *shape)
    X += rng.normal(0, 1.5 / np.sqrt(shape[-1]), (g, shape[-1]))[labels]
    return X, labels


def _variances(X: np.ndarray) -> np.ndarray:
    from sklearn.decomposition import PCA

    return PCA().fit(X).explained_variance_[: len(X) - 1]


def _discriminant(name: str, X: np.ndarray, labels: np.ndarray) -> np.ndarray:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

    model = LinearDiscriminantAnalysis("lsqr") if name == "lda" else QuadraticDiscriminantAnalysis()
    return model.fit(X, labels).predict_proba(X)


def _each(indices: np.ndarray, function: Callable, *arrays: np.ndarray) -> list:
    return [(function(*(np.asarray(array[i]) for array in arrays)),) for i in indices]


def _with_sklearn(call: Call) -> Call:
    # Imports are no part of a first call.
    import sklearn.decomposition
    import sklearn.discriminant_analysis  # noqa: F401

    return call


def _pca(X: np.ndarray) -> Workload:
    return Workload(lambda: js.pca(X).variances, {"scikit-learn": partial(_with_sklearn, partial(_variances, X))}, same)


@workload(1, 2)
def pca(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """1,000,000 x 50"""
    return _pca(predictors(rng, size(1_000_000), size(50)))


@workload(2)
def pca_wide(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """300 x 20,000"""
    return _pca(predictors(rng, size(300), size(20_000)))


@workload(2)
def pca_batch(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """5,000 PCAs of 100 x 8"""
    X = predictors(rng, size(5000), size(100), size(8))
    peer = partial(peers.on_all_cores, _each, len(X), _variances, X)
    return Workload(lambda: (js.pca(X).variances,), {"scikit-learn": peer}, same)


def _classify(name: str, X: np.ndarray, labels: np.ndarray) -> Workload:
    peer = partial(_with_sklearn, partial(_discriminant, name, X, labels))
    return Workload(lambda: getattr(js, name)(X, labels).posterior(X), {"scikit-learn": peer}, similar)


@workload(5, 20)
def qda(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """600,000 x 40, four classes, with posteriors"""
    return _classify("qda", *classes(rng, 4, size(600_000), size(40)))


@workload(2)
def lda(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """600,000 x 40, four classes, with posteriors"""
    return _classify("lda", *classes(rng, 4, size(600_000), size(40)))


@workload(2)
def lda_batch(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """5,000 LDAs of 150 x 4, three classes, with posteriors"""
    X, labels = classes(rng, 3, size(5000), size(150), size(4))
    peer = partial(peers.on_all_cores, _each, len(X), partial(_discriminant, "lda"), X, labels)
    return Workload(lambda: (js.lda(X, labels).posterior(X),), {"scikit-learn": peer}, similar)


def _kmeans(X: np.ndarray, k: int, ours: dict[str, Any], theirs: dict[str, Any], check: Callable) -> Workload:
    warnings.simplefilter("ignore", js.FitWarning)

    def peer() -> Call:
        from sklearn.cluster import KMeans

        return lambda: KMeans(k, **theirs).fit(X).inertia_

    return Workload(lambda: js.kmeans(X, k, **ours).inertia, {"scikit-learn": peer}, check)


@workload(1, 2)
def kmeans(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """200,000 x 32 with no clusters, k = 32, 20 steps from the same start"""
    X, k = predictors(rng, size(200_000), size(32)), size(32)
    options = {"init": X[:k], "n_init": 1, "max_iter": 20, "tol": 0}
    return _kmeans(X, k, options, options, same)


@workload()
def kmeans_starts(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """50,000 x 16 in 12 overlapping clusters, 10 starts to convergence"""
    X, k = predictors(rng, size(50_000), size(16)), size(12)
    X += rng.normal(0, 0.8, (k, X.shape[1]))[rng.integers(k, size=len(X))]
    check = partial(np.testing.assert_allclose, rtol=0.02)
    return _kmeans(X, k, {"seed": 0}, {"n_init": 10, "tol": 0, "random_state": 0}, check)


@workload(2)
def hclust(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """5,000 x 10, complete linkage"""
    from scipy.cluster.hierarchy import linkage

    X = predictors(rng, size(5000), size(10))
    return Workload(lambda: js.hclust(X).merges, {"SciPy": lambda: partial(linkage, X, "complete")}, same)
