"""Components, classification and clustering."""

from functools import partial

import jax
import numpy as np
from scipy.cluster.hierarchy import linkage
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import jaxstat as js
from benchmarks.sweep.cases import beside, case
from benchmarks.workloads import compiled

ARRAYS = ("small", "tall", "wide")


@case(*ARRAYS)
def pca(d):
    return beside(
        lambda: abs(js.pca(d.X, n_components=3).scores[:50]),
        sklearn=lambda: abs(PCA(3, svd_solver="covariance_eigh").fit_transform(d.X)[:50]),
    )


@case(*ARRAYS)
def jit_pca(d):
    peer = compiled(lambda X: jax.numpy.linalg.eigh(jax.numpy.cov(X, rowvar=False)), d.X)
    return beside(
        compiled(lambda X: ((found := js.pca(X)).variances, found.loadings), d.X),
        JAX=lambda: peer()[0],
        sklearn=lambda: PCA().fit(d.X).explained_variance_,
    )


def _classify(d, ours, model):
    X = d.X + 0.3 * d.codes[:, None] / d.p**0.5
    return beside(lambda: ours(X, d.codes).posterior(X), 0.05, sklearn=lambda: model.fit(X, d.codes).predict_proba(X))


@case(*ARRAYS)
def lda(d):
    return _classify(d, js.lda, LinearDiscriminantAnalysis("lsqr"))


@case(*ARRAYS)
def qda(d):
    return _classify(d, js.qda, QuadraticDiscriminantAnalysis())


@case("small", "tall")
def lda_formula(d):
    frame, formula = d.frame("gaussian"), "g ~ " + " + ".join(d.names)
    model, X = LinearDiscriminantAnalysis("lsqr"), frame[d.names]
    return beside(
        lambda: js.lda(formula, frame).posterior(frame), 0.05, sklearn=lambda: model.fit(X, frame.g).predict_proba(X)
    )


@case(*ARRAYS)
def kmeans(d):
    X = d.X + d.rng.normal(0, 2 / d.p**0.25, (6, d.p))[d.rng.integers(6, size=d.n)]
    return beside(
        lambda: js.kmeans(X, 6, seed=0, n_init=3).inertia,
        0.1,
        sklearn=lambda: KMeans(6, n_init=3, tol=0, random_state=0).fit(X).inertia_,
    )


@case("small", wide=(2100, 500))
def hclust(d):
    return beside(lambda: js.hclust(d.X, linkage="ward").merges, SciPy=partial(linkage, d.X, "ward"))


@case("small", "wide")
def linear_predictor(d):
    mean, cov = d.X.mean(0), np.cov(d.X.T)
    return beside(lambda: js.linear_predictor(mean, cov).coef, NumPy=lambda: np.linalg.solve(cov[1:, 1:], cov[1:, 0]))
