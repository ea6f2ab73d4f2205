import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from support import central_difference, close

import jaxstat as js

COV = np.array([[4, 2, 0.5, 0], [2, 3, 0.2, 0.6], [0.5, 0.2, 1, 0.3], [0, 0.6, 0.3, 0.5]])


def draw(*shape, seed=0, cov=COV):
    return np.random.default_rng(seed).standard_normal((*shape, len(cov))) @ np.linalg.cholesky(cov).T


def test_worked_values():
    equal = js.pca_from_cov(0.8 + 0.2 * np.eye(5), nobs=50)
    close([*equal.variances, equal.proportion[0]], [4.2, 0.2, 0.2, 0.2, 0.2, 0.84])
    assert list(np.isnan(equal.variance_confint()[:, 0])) == [False] + [True] * 4
    assert np.isnan(equal.loading_confint(1)).all() and np.isfinite(equal.loading_confint(0)).all()
    vectors = np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]]).T / np.sqrt([3, 2, 6])
    pca = js.pca_from_cov(vectors * [10, 5, 1] @ vectors.T, nobs=80)
    close(pca.variance_confint(method="wald")[0], [6.901, 13.099], 1e-4)
    close(80 * (np.ptp(pca.loading_confint(1)[0]) / 2 / 1.959964) ** 2, 0.71875, 1e-6)
    close(pca.loadings, vectors * [1, 1, -1])
    assert js.pca_from_cov(np.eye(2) * [2, 1], nobs=5).variance_confint()[0, 1] == np.inf


@pytest.mark.parametrize("shape", [(30, 5), (40_000, 6), (12, 300)])
def test_it_is_scikit_learns_whatever_the_mean(shape):
    X = np.random.default_rng(0).integers(-1000, 1000, shape) * np.linspace(1, 3, shape[1]).round()
    ours, theirs = js.pca(X + 1e12), PCA(svd_solver="full").fit(X)
    k = ours.n_components
    close(ours.variances, theirs.explained_variance_[:k])
    close(ours.loadings, theirs.components_[:k].T, atol=1e-7)
    close(ours.scores, theirs.transform(X)[:, :k], atol=1e-3)
    close(ours.inverse_transform(ours.scores), X + 1e12, 1e-14)
    close(ours.correlations[0], np.corrcoef(X[:, 0], ours.scores, rowvar=False)[0, 1:], atol=1e-6)


def test_small_variances_keep_their_digits():
    X = draw(200) * [1e5, 1, 1e-4, 1]
    close(js.pca(X).variances, np.linalg.svd(X - X.mean(0))[1] ** 2 / 199, 1e-6, 0)
    assert js.pca(np.c_[X[:, 1], X[:, 3], X[:, 1] - X[:, 3]]).variances[2] == 0


def test_rules_and_frames():
    pca = js.pca_from_cov(np.diag([9, 6, 2, 1.5, 1, 0.5]))
    assert [pca.choose(rule) for rule in ("kaiser", "elbow", 0.75, 0.76, 1)] == [2, 2, 2, 3, 6]
    d = pd.DataFrame(draw(30), columns=list("abcd"))
    pca = js.pca(d, standardize=True, n_components=2)
    close(pca.transform(d[::-1].assign(other="text")[["other", *"dcba"]])[::-1], pca.scores)
    close(js.pca_from_cov(d.cov(), mean=d.mean(), standardize=True).transform(d)[:, :2], pca.scores)
    close(pickle.loads(pickle.dumps(pca)).loading_region(0, ["a", "c"]).center, pca.loadings[[0, 2], 0])
    for bad, message in (
        ("x", "'e' must be numeric"),
        (np.nan, "'e' is missing"),
        (np.inf, "'e' is infinite"),
        (0.1, "'e' is constant"),
    ):
        with pytest.raises(js.DataError, match=message):
            js.pca(d.assign(e=bad), standardize=True)
    with pytest.warns(js.FitWarning, match="1 INVALID"):
        batch = js.pca(np.stack([d, d.where(d < 2)]), standardize=True, n_components=2)
    close(batch.variances, [pca.variances, [np.nan] * 2])
    assert "PC2" in str(batch) and batch.table().shape == (4, 3)


@pytest.mark.parametrize("standardize", [False, True])
def test_limits_cover(standardize):
    reps, truth = 1500, js.pca_from_cov(COV, standardize=standardize)
    pca, margin = js.pca(draw(reps, 2000, seed=1), standardize=standardize), 3 * np.sqrt(0.09 / reps)

    def coverage(limits, true):
        return ((limits[..., 0] < true) & (true < limits[..., 1])).mean(0)

    for method in ("ratio", "wald"):
        close(coverage(pca.variance_confint(0.9, method), truth.variances), 0.9, atol=margin)
    for k in range(4):
        true = truth.loadings[:, k] * np.sign(pca.loadings[..., k] @ truth.loadings[:, k])[:, None]
        close(coverage(pca.loading_confint(k, 0.9), true), 0.9, atol=margin)
        # A loading near 1 is nearly fixed by the others, and needs a far larger sample.
        rows = np.argsort(np.abs(truth.loadings[:, k]))[:2]
        close(pca.loading_region(k, rows, 0.9).contains(true[:, rows]).mean(), 0.9, atol=margin)


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [0, 1, 2, 3, 0], list(range(12))])
def test_standardized_limits_are_the_delta_methods_whatever_the_rank(rows):
    X = np.random.default_rng(0).normal(size=(12, 6))[rows]
    pca, S = js.pca(X, standardize=True), np.corrcoef(X.T)

    def leading(S):
        vector = np.linalg.eigh((S + S.T) / 2 / np.sqrt(np.outer(np.diag(S), np.diag(S))))[1][:, -1]
        return vector * np.sign(vector @ pca.loadings[:, 0])

    slopes = central_difference(leading, S)
    cov = 2 * np.einsum("aij,ik,jl,bkl->ab", slopes, S, S, slopes) / len(X)
    close(np.ptp(pca.loading_confint(0), axis=1), 2 * 1.959964 * np.sqrt(np.diag(cov)), 1e-6)
    close(pca.loading_region(0, [1, 4]).half_axes ** 2, 5.991465 * np.linalg.eigvalsh(cov[1::3, 1::3])[::-1], 1e-6)


def test_lawleys_test_holds_its_size_and_has_power():
    equal = (0.4 + 0.6 * np.eye(4)) * np.outer([1, 2, 3, 4], [1, 2, 3, 4])
    close(
        (js.equicorrelation_test(draw(4000, 2000, cov=equal)).pvalue < 0.1).mean(), 0.1, atol=3 * np.sqrt(0.09 / 4000)
    )
    assert js.equicorrelation_test(draw(200)).pvalue < 1e-6


@pytest.mark.parametrize("shape", [(9, 4), (4, 6)])
def test_gradients_and_vmap(shape):
    X = np.random.default_rng(0).normal(size=(2, *shape))

    def summary(X):
        pca = js.pca(X, standardize=shape[0] > 5)
        return (
            (pca.variances * np.arange(1, pca.n_components + 1)).sum() + pca.scores[0, 1] + pca.loading_confint(0).sum()
        )

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(summary)))(X)
    close(values[1], summary(X[1]))
    close(gradients[1], central_difference(summary, X[1]), 1e-5, 1e-7)
    assert isinstance(js.pca(jnp.asarray(X)).loadings, jax.Array)


@pytest.mark.parametrize("standardize", [False, True])
def test_the_bootstrap_aligns_signs(standardize):
    X = draw(600, cov=np.array([[1, -0.8, 0.1], [-0.8, 1, 0.1], [0.1, 0.1, 0.7]])) + 1e6
    pca = js.pca(X, standardize=standardize)
    boot = js.bootstrap(pca, 400, seed=0)
    again = js.pca(X.repeat(boot.freq(7), 0), standardize=standardize)
    close(boot.variances[7], again.variances)
    close(np.abs(boot.loadings[7]), np.abs(again.loadings), atol=1e-8)
    assert (np.einsum("bpk,pk->bk", boot.loadings, pca.loadings) > 0.9).all()
    close(boot.confint(method="bca")[:3], pca.variance_confint(), 0.05)
    close(js.bootstrap(pca, 400, seed=0, statistic=lambda p: p.loadings).draws, boot.loadings)


@pytest.mark.parametrize(("n", "p"), [(300, 3), (6, 9)])
def test_small_variances_survive_a_column_in_large_units(n, p):
    X = np.random.default_rng(0).normal(size=(n, p)) * np.r_[1, 1e8, np.full(p - 2, 0.1)]
    expected = np.linalg.svd(X - X.mean(0), compute_uv=False)[: min(n - 1, p)] ** 2 / (n - 1)
    found = [jax.jit(lambda x: js.pca(x).variances)(X), js.pca_from_cov(np.cov(X.T)).variances[: len(expected)]]
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-5)
    boot = js.bootstrap(js.pca(X, n_components=2), 3, seed=1)
    refit = js.pca(np.repeat(X, boot.freq(0).astype(int), 0))
    np.testing.assert_allclose(boot.variances[0, :2], refit.variances[:2], rtol=1e-5)


def test_a_constant_column_has_no_correlations():
    found = js.pca(np.insert(draw(300), 1, 1, axis=1)).correlations
    assert np.isnan(found).any(1).tolist() == [False, True, False, False, False]


def test_one_row_of_scores_gives_one_row():
    pca = js.pca(draw(30))
    close(pca.inverse_transform(pca.scores[0]), draw(30)[:1])


def test_a_member_that_is_no_covariance_is_invalid():
    matrices = np.array([np.eye(2), [[1, 2], [2, 1]]])
    with pytest.warns(js.FitWarning):
        assert js.pca_from_cov(matrices).status.tolist() == [js.Status.OK, js.Status.INVALID]
    assert jax.jit(lambda S: js.pca_from_cov(S).status)(matrices[1]) == js.Status.INVALID
