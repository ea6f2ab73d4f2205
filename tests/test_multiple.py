import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.multivariate.manova import MANOVA
from support import central_difference, close, quietly, with_ones

import jaxstat as js

ROOT = np.array([[1, 0, 0], [0.8, 0.6, 0], [-1, 0.5, 2]])


def data(n=20, members=(), seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, X[:, :1] * [1, 2, 3] + rng.normal(size=(*members, n, 3)) @ ROOT.T


def test_the_fit_is_that_of_each_response_on_the_complete_rows():
    X, Y = data()
    Y[2, 1], weights, freq = np.nan, np.linspace(1, 2, 20), 1 + np.arange(20) % 2
    fit, rows = js.mlm(X, Y + 1e6, weights=weights, freq=freq), np.repeat(np.arange(20), freq * (np.arange(20) != 2))
    singles = [js.lm(X[rows], y + 1e6, weights=weights[rows]) for y in Y[rows].T]
    for name in ("coef", "se", "pvalue", "r2"):
        close(getattr(fit, name), np.array([getattr(single, name) for single in singles]).T)
    close(fit.confint()[:, 1], singles[1].confint())
    close(fit.response(2).cooks_distance[rows], singles[2].cooks_distance)
    residual = np.array([single.residuals("pearson") for single in singles])
    close(fit.residual_cov, residual @ residual.T / (len(rows) - 4))
    close(fit.cov, np.kron(fit.residual_cov, singles[0].cov / singles[0].sigma ** 2))
    density = stats.multivariate_normal(cov=fit.residual_cov_mle).logpdf(residual.T) + 1.5 * np.log(weights[rows])
    close(fit.loglik, density.sum())
    assert fit.n_missing == 1 and np.isnan(fit.fitted[2]).all() and fit.table().loc[("y1", "x2"), "se"] == fit.se[3, 1]
    close(pickle.loads(pickle.dumps(fit)).interval(X[:2]), fit.interval(X[:2]))


def test_regions_cover_and_tests_hold_their_size():
    reps = 4000
    margin, (X, Y) = 3 * np.sqrt(0.09 / reps), data(30, (reps,))
    fit, row, mean = js.mlm(X, Y), np.array([2.0, -1, 1]), np.array([2.0, 4, 6])
    future = mean + np.random.default_rng(1).normal(size=(reps, 3)) @ ROOT.T
    combine = np.random.default_rng(2).normal(size=(40, 3))
    for kind, truth in (("mean", mean), ("observation", future)):
        close(fit.prediction_region(row, kind, 0.9).contains(truth).mean(), 0.9, atol=margin)
        low, high = np.moveaxis(fit.interval(row[None], kind, 0.9, combine)[:, 0], -1, 0)
        assert 0.9 - margin < ((low < truth @ combine.T) & (truth @ combine.T < high)).all(1).mean() < 0.95
    result = js.compare(js.mlm(X[:, 0], Y), fit)
    for test in (result.wilks, result.pillai, result.hotelling, result.bartlett):
        close((test.pvalue < 0.1).mean(), 0.1, atol=margin)
    close(fit[7].coef, js.mlm(X, Y[7]).coef)
    assert fit[:3].table().loc[(2, "y1", "x0"), "coef"] == fit.coef[2, 1, 1]
    close(js.anova(fit[:3]).loc[2], js.anova(fit[2]))
    assert result.table().loc[(5, "roy"), "value"] == result.roy.value[5] and "lower bound" in str(result) + str(fit)


def test_terms_are_tested_as_statsmodels_does():
    X, Y = data(40)
    d = pd.DataFrame(np.c_[X, Y], columns=list("abcuvw")).assign(g=np.arange(40) % 4)
    table = js.anova(js.mlm("u + v + w ~ C(g) * a + b", d), type=3)
    theirs = MANOVA.from_formula("u + v + w ~ C(g, Sum) * a + b", d).mv_test().results
    for term in table.index:
        expected = theirs[term.replace("(g)", "(g, Sum)")]["stat"].astype(float)
        close(table.loc[term, ["wilks", "pillai", "hotelling", "roy"]], expected["Value"])
        close(table.loc[term, ["wilks_pvalue", "pvalue", "roy_pvalue"]], expected["Pr > F"].iloc[[0, 1, 3]], 1e-6)


def test_no_effect_at_all():
    d = dict(g=list("aaaabbbb"), u=[0.1, 0.2, 0.3, 0.7] * 2, v=[0.5, 0.1, 0.3, 0.2, 0.2, 0.3, 0.1, 0.5])
    result = js.compare(js.mlm("u + v ~ 1", d), js.mlm("u + v ~ g", d))
    assert result.wilks.value == 1 and (result.table().pvalue == 1).all()
    assert js.anova(js.mlm("u + v ~ g", d)).wilks_pvalue["g"] == 1


def test_responses_that_cannot_be_fitted():
    X, Y = data()
    for responses, message in [
        (np.c_[Y, Y[:, 0] - Y[:, 1] + X[:, 2]], "'y3' is a linear function of the predictors and of 'y0'"),
        (np.c_[Y, X[:, 2] + 5], "'y3' is a linear function of the predictors$"),
        (np.random.default_rng(0).normal(size=(20, 17)), "17 responses need as many residual degrees"),
        (np.where(Y[3, 1] == Y, np.inf, Y), "'y1' is infinite in row 3"),
        (Y.T, "transpose"),
    ]:
        with pytest.raises(js.DataError, match=message):
            js.mlm(X, responses)
    with pytest.warns(js.FitWarning, match="1 INVALID"):
        batch = js.mlm(X, np.stack([Y, Y[:, [0, 1, 1]]]))
    assert np.isnan(batch.residual_cov[1]).all() and np.isfinite(batch.se[0]).all()
    with quietly():
        aliased = js.mlm(np.c_[X, X[:, 0]], Y)
    close(aliased.coef[:4], js.mlm(X, Y).coef)
    assert np.isnan(aliased.coef[4]).all()


def test_transformations():
    X, Y = data(12, (3,))

    def summary(X, Y):
        fit = js.mlm(X, Y)
        test, limits = js.compare(js.mlm(X[:, :1], Y), fit), fit.interval(X[:2], "observation")
        return fit.se.sum() + fit.partial_correlation[0, 1] + test.wilks.pvalue + limits.sum() + fit.loglik + fit.r2[1]

    close(jax.jit(jax.vmap(summary, (None, 0)))(X, Y), [summary(X, y) for y in Y])
    gradients = jax.jit(jax.grad(summary, (0, 1)))(X, Y[0])
    close(gradients[0], central_difference(lambda X: summary(X, Y[0]), X), 1e-5, 1e-6)
    close(gradients[1], central_difference(lambda Y: summary(X, Y), Y[0]), 1e-5, 1e-6)
    returned = jax.vmap(lambda y: js.mlm(X, y))(Y)
    close(returned.residuals(), js.mlm(X, Y).residuals())
    close(returned[1].predict(X[:2]), with_ones(X[:2]) @ js.mlm(X, Y[1]).coef)


def test_the_best_linear_predictor_is_the_regression():
    X, Y = data()
    d = pd.DataFrame(np.c_[Y, X * [1e-6, 1, 1e6]], columns=list("uvwabc"))
    best, fit = js.linear_predictor(d.mean(), d.cov(), ["u", "v", "w"]), js.mlm("u + v + w ~ a + b + c", d)
    close(np.vstack([best.intercept, best.coef]), fit.coef)
    close(best.multiple_correlation**2, fit.r2)
    close(best.partial_correlation, fit.partial_correlation)
    close(best.predict(d[list("cba")]), fit.fitted)
    means, covs = np.zeros((2, 6)), np.stack([d.cov(), 2 * d.cov()])
    traced = jax.jit(jax.vmap(lambda mean, cov: js.linear_predictor(mean, cov, [1]).residual_cov))(means, covs)
    close(traced, js.linear_predictor(means, covs, [1]).residual_cov)
    for cov, message in ((np.ones((3, 3)), "'x2' is constant, or collinear"), (2 - np.eye(3), "negative variance")):
        with pytest.raises(js.DataError, match=message):
            js.linear_predictor(np.zeros(3), cov)


def test_an_infinite_response_counts_only_in_a_row_that_is_used():
    rng = np.random.default_rng(0)
    X, Y, weights = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)), np.r_[0, np.ones(29)]
    Y[0, 1], Y[1], Y[2, 0], X[2, 0] = np.inf, [np.inf, np.nan], -np.inf, np.nan
    close(js.mlm(X, Y, weights=weights).residual_cov, js.mlm(X[3:], Y[3:]).residual_cov)
    with pytest.raises(js.DataError, match="'y1' is infinite in row 0"):
        js.mlm(X, Y)
