"""Components, classification and clustering."""

from functools import partial

import jax
import numpy as np
from scipy import special, stats
from scipy.cluster.hierarchy import linkage
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import jaxstat as js
from benchmarks import peers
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


@case("small", tall=(41_000, 14), wide=(2900, 170))
def pca_bootstrap(d):
    reps = 700 if d.n < 1000 else 100

    def peer():
        rng = np.random.default_rng(0)
        resamples = (d.X.take(rng.integers(d.n, size=d.n), 0) for _ in range(reps))
        return np.mean([np.linalg.eigh(np.cov(rows.T))[0] for rows in resamples], 0)

    return beside(lambda: js.bootstrap(js.pca(d.X), reps, seed=0).variances.mean(0), 0.1, NumPy=peer)


@case(*ARRAYS)
def equicorrelation(d):
    def peer():
        r, p = np.corrcoef(d.X.T), d.p
        by_row = (r.sum(1) - 1) / (p - 1)
        gap = (1 - by_row.mean()) ** 2
        gamma = (p - 1) ** 2 * (1 - gap) / (p - (p - 2) * gap)
        stat = (d.n - 1) / gap * (p * (p - 1) / 2 * r[np.triu_indices(p, 1)].var() - gamma * p * by_row.var())
        return stat, stats.chi2.sf(stat, (p + 1) * (p - 2) / 2)

    return beside(lambda: js.equicorrelation_test(d.X)[::2], NumPy=peer)


@case("small", "tall")
def bayes_rule(d):
    means, cov = d.X[:3], np.cov(d.X.T)
    rule = js.bayes_rule([partial(jax.scipy.stats.multivariate_normal.logpdf, mean=mean, cov=cov) for mean in means])
    classes = [stats.multivariate_normal(mean, cov) for mean in means]
    return beside(
        partial(rule.posterior, d.X), SciPy=lambda: special.softmax([one.logpdf(d.X) for one in classes], axis=0)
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


@case("tall", "wide")
def lda_left_out(d):
    X = d.X + 0.3 * d.codes[:, None] / d.p**0.5
    return beside(
        lambda: js.lda(X, d.codes).error_rate("loo"),
        0.02,
        R=peers.in_r("mean(lda(X, y, CV = TRUE)$class != y)", X, d.codes, ("MASS",)),
    )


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
