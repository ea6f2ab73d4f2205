import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import xlogy
from support import close, quietly, sample, with_ones

import jaxstat as js

DEVIANCE = {
    "gaussian": lambda y, mean: (y - mean) ** 2,
    "binomial": lambda y, mean: -2 * (xlogy(y, mean) + xlogy(1 - y, 1 - mean)),
    "poisson": lambda y, mean: 2 * (xlogy(y, y) - xlogy(y, mean) - y + mean),
    "gamma": lambda y, mean: 2 * (y / mean - 1 - np.log(y / mean)),
}


def by_loop(X, y, labels, family, weights, **options):
    loss = np.full(len(y), np.nan)
    for label in np.unique(labels):
        out = labels == label
        fit = js.glm(pd.DataFrame(X), np.where(out, np.nan, y), family=family, weights=weights, **options)
        loss[out] = weights[out] * DEVIANCE[family](y[out], fit.predict(X[out]))
    return np.where(weights > 0, loss, np.nan)


@pytest.mark.parametrize(
    ("family", "link", "options"),
    [
        ("gaussian", "identity", {}),
        ("gaussian", "identity", dict(ridge=3.0)),
        ("binomial", "probit", {}),
        ("binomial", "logit", dict(firth=True)),
        ("poisson", "log", dict(ridge=1.0)),
        ("gamma", "inverse", {}),
    ],
)
def test_the_loss_is_that_of_a_loop(family, link, options):
    X, y = sample(family, link, 40)
    y[2], weights = np.nan, np.r_[0, np.linspace(1, 2, 39)]
    fit = js.glm(X, y, family=family, link=link, weights=weights, **options)
    for folds, labels in (("loo", np.arange(40)), (np.arange(40) % 7 % 4,) * 2, (5, None)):
        result = js.cross_validate(fit, folds, **({"seed": 3} if labels is None else {}))
        expected = by_loop(X, y, result.folds if labels is None else labels, family, weights, link=link, **options)
        close(result.row_loss, expected, 1e-6)
        close(result.loss, np.nanmean(expected), 1e-6)
    assert np.ptp(np.bincount(result.folds + 1)[1:]) == 1 and "5 folds" in str(result)


def test_many_compiled_folds():
    X, y = sample("binomial", "logit", 600)
    result = js.cross_validate(js.glm(X, y, family="binomial"), "loo")
    mean = js.glm(X[1:], y[1:], family="binomial").predict(X[:1])
    close(result.row_loss[0], DEVIANCE["binomial"](y[0], mean[0]))


def test_frequencies_are_repeated_rows():
    X, y = sample("poisson", "log", 30)
    freq = 1 + np.arange(30) % 4
    for family in ("gaussian", "poisson"):
        fits = js.glm(X, y, family=family, freq=freq), js.glm(X.repeat(freq, 0), y.repeat(freq), family=family)
        short, long = (js.cross_validate(fit, "loo") for fit in fits)
        close([short.loss, short.se], [long.loss, long.se])
        close(js.cross_validate(fits[0], freq.sum(), seed=0).loss, long.loss)


def test_clusters_are_held_out_whole():
    d = js.datasets.investment()
    fit = js.lm("invest ~ value", d, cluster="firm")
    close(js.cross_validate(fit, "loo").loss, js.cross_validate(js.lm("invest ~ value", d), "firm").loss)
    assert (d.assign(fold=js.cross_validate(fit, 3, seed=0).folds).groupby("firm").fold.nunique() == 1).all()
    with pytest.raises(js.DataError, match="split one of the fit's clusters"):
        js.cross_validate(fit, "year")
    with pytest.raises(js.DataError, match="more than the 11 clusters"):
        js.cross_validate(fit, 12)


def test_rows_that_the_other_folds_cannot_predict():
    d = pd.DataFrame(dict(g=list("aaabbbc"), y=[0, 0, 2, 1, 2, 4, 3]))
    for family in ("gaussian", "poisson"):
        with pytest.warns(js.FitWarning, match="do not determine"):
            result = js.cross_validate(js.glm("y ~ g", d, family=family), "loo")
        assert np.isnan(result.loss) and list(np.isnan(result.row_loss)) == [False] * 6 + [True]
    assert result.row_loss[2] == np.inf


def test_a_far_outlying_row_is_refitted():
    X, y = sample("gaussian", "identity", 20)
    X[0] = 1e7
    close(js.cross_validate(js.lm(X, y), "loo").row_loss, by_loop(X, y, np.arange(20), "gaussian", np.ones(20)), 1e-6)


def test_batches_groups_and_likelihoods():
    X, Y = sample("binomial", "logit", 90, members=(3,))
    folds, by = np.arange(90) % 5, np.arange(90) // 45
    single = [js.cross_validate(js.glm(X, y, family="binomial"), folds).loss for y in Y]
    close(js.cross_validate(js.glm(X, Y, family="binomial"), folds).loss, single)
    with quietly():
        grouped = js.cross_validate(js.glm(X, Y[0], family="binomial", by=by), folds)
    close(grouped.row_loss[45:], js.cross_validate(js.glm(X[45:], Y[0, 45:], family="binomial"), folds[45:]).row_loss)

    def loglik(eta, y):
        return y * eta - jnp.logaddexp(0, eta)

    general = js.mle(lambda beta, row: loglik(row[0] @ beta, row[1]), np.zeros(3), (with_ones(X), Y[0]))
    for fit in (general, js.glm(X, Y[0], family=js.Family(loglik))):
        close(js.cross_validate(fit, folds).loss, single[0])
