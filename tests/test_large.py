"""The shortcuts that tall and wide inputs take, against statsmodels and plain NumPy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special
from support import close, quietly, same_fit, with_ones

import jaxstat as js

SHAPES = [(40_000, 6), (1200, 70)]


def design(n, p, origin=0.0):
    """With a rare dummy in the second column, and a linear predictor."""
    rng = np.random.default_rng(n + p)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    X[:, 1] = np.arange(n) % (n // 12) == 5
    return rng, X + origin * (np.arange(p) % 2 == 0), X @ rng.normal(0, 0.6 / p**0.5, p)


@pytest.mark.parametrize("origin", [0, 2, 1e5])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_logit_and_what_follows_it(shape, origin):
    rng, X, eta = design(*shape, origin)
    y, clusters = rng.logistic(eta) > 0, rng.integers(300, size=len(X))
    Z = with_ones(X - X.mean(0))
    model = sm.GLM(1.0 * y, Z, sm.families.Binomial())
    other, fit = model.fit(tol=1e-13), js.glm(X, y, family="binomial")
    close([fit.coef[1:], fit.se[1:]], [other.params[1:], other.bse[1:]])
    close(fit.predict(X), other.fittedvalues)
    close(fit.interval(X), other.get_prediction().conf_int(), 1e-6)
    close(fit.leverage, other.get_hat_matrix_diag(), 1e-6)
    close(fit.influence()[:, 1:], (model.score_obs(other.params) @ other.cov_params())[:, 1:], 1e-6, 1e-8)
    close(js.glm(X, y, family="binomial", cov="HC0").se[1:], model.fit(tol=1e-13, cov_type="HC0").bse[1:], 1e-6)
    clustered = model.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": clusters})
    close(js.glm(X, y, family="binomial", cov="HC1", cluster=clusters).se[1:], clustered.bse[1:], 1e-6)


def test_predictions_of_many_rows_notice_a_bad_one():
    rng, X, eta = design(70_000, 3)
    fit, new = js.glm(X, rng.poisson(np.exp(eta)), family="poisson"), X.copy()
    new[-2, 0] = np.nan
    close(fit.predict(new), np.where(np.isnan(new[:, 0]), np.nan, fit.fitted))
    new[-1, 2] = -np.inf
    with pytest.raises(js.DataError, match="'x2' is infinite in new row 69999"):
        fit.predict(new)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("shape", [(200, 6), *SHAPES])
def test_aliased_columns_are_the_later_ones(shape, family):
    rng, X, eta = design(*shape, 2)
    X, y = X * 10.0 ** rng.integers(-4, 5, X.shape[1]), rng.poisson(np.exp(eta))
    extra = [X[:, 0] / X[:, 0].std() - 3 * X[:, 2] / X[:, 2].std() + 0.7, 0 * y, 0 * y + 0.1, X[:, 1].max() - X[:, 1]]
    with quietly():
        fit = js.glm(np.column_stack([X[:, :3], *extra, X[:, 3:]]), y, family=family)
    kept = ~np.isin(np.arange(len(fit.names)), [4, 5, 6, 7])
    other = sm.GLM(y, with_ones(X / X.std(0)), getattr(sm.families, family.title())()).fit(tol=1e-13)
    assert fit.status == js.Status.RANK_DEFICIENT and (fit.estimated == kept).all()
    close(np.array([fit.coef, fit.se])[:, kept] * np.r_[1, X.std(0)], [other.params, other.bse], 1e-6)
    close(fit.fitted, other.fittedvalues)
    # The last column has no part in any relation, so a change in it alone is predicted; one in the first is not.
    new = np.tile(np.column_stack([X[:, :3], *extra, X[:, 3:]])[0], (2, 1))
    new[0, -1], new[1, 0] = 0, 0
    assert np.isnan(fit.predict(new)).tolist() == [False, True]


@pytest.mark.parametrize("gap", [1e-4, 1e-7, 1e-10])
def test_a_nearly_aliased_column_is_kept(gap):
    rng, X, eta = design(12_000, 6)
    noise, y = rng.normal(size=len(X)), rng.normal(eta)
    fit, other = js.lm(np.c_[X, X[:, 0] + gap * noise], y), sm.OLS(y, with_ones(np.c_[X, noise])).fit()
    assert fit.status == js.Status.OK
    close(fit.stat[-1], other.tvalues[-1], 0, 1e-5)


@pytest.mark.parametrize("separated", [False, True])
@pytest.mark.parametrize("shape", [(9000, 4), *SHAPES])
def test_firths_modified_score_vanishes(shape, separated):
    rng, X, eta = design(*shape)
    y, Z = (rng.logistic(eta) > 0) & ~(separated & (X[:, 1] == 1)), with_ones(X)
    fit = js.glm(X, y, family="binomial", firth=True)
    mean = special.expit(Z @ fit.coef)
    cov = np.linalg.inv((Z.T * (mean * (1 - mean))) @ Z)
    score = Z.T @ (y - mean + mean * (1 - mean) * np.vecdot(Z @ cov, Z) * (0.5 - mean))
    assert (abs(cov @ score) < 2e-7 * fit.se).all()
    close(fit.se, np.sqrt(cov.diagonal()))


@pytest.mark.parametrize("own_designs", [False, True])
def test_wide_batches_equal_single_fits(own_designs):
    rng, X, eta = design(4000 if own_designs else 700, 70)
    Y = rng.poisson(np.exp(eta), (4, len(X))).astype(float)
    Y[1, X[:, 1] == 1], Y[2, 3], Y[3, 0] = 0, np.nan, -1
    with quietly():
        fits = js.glm(np.stack([X] * 4) if own_designs else X, Y, family="poisson")
        for i in range(3):
            same_fit(fits[i], js.glm(X, Y[i], family="poisson"))
    assert fits.status.tolist() == [js.Status.OK, js.Status.SEPARATED, js.Status.OK, js.Status.INVALID]


def test_wide_resamples_equal_refits():
    rng, X, eta = design(600, 70)
    y = rng.normal(eta)
    boot = js.bootstrap(js.lm(X, y), 9, seed=0)
    for i in (0, 8):
        close(boot.draws[i], sm.WLS(y, with_ones(X), boot.freq(i)).fit().params)


@pytest.mark.parametrize("kind", ["wild", "residual"])
def test_replicates_without_refits_equal_those_with(kind):
    rng, X, eta = design(3000, 4, 50)
    weights, freq = rng.integers(3, size=len(X)), rng.integers(1, 3, len(X))
    with quietly():
        fit = js.lm(np.c_[X, X[:, 0]], rng.normal(eta), weights=weights, freq=freq, offset=X[:, 3] ** 2)
        refits = js.bootstrap(fit, 70, seed=3, kind=kind, statistic=lambda replicate: np.asarray(replicate.coef))
    close(js.bootstrap(fit, 70, seed=3, kind=kind).draws, refits.draws)


def test_sandwiches_of_groups_of_any_size():
    rng, X, eta = design(36_000, 2)
    by = np.r_[np.repeat([0, 2, 3, 4], [20, 21, 300, 659]), np.ones(35_000, int)][rng.permutation(len(X))]
    y = rng.normal(eta)
    fits = js.lm(X[:, :1], y, by=by, cov="HC3")
    close(fits.se, [sm.OLS(y[by == g], with_ones(X[by == g, 0])).fit(cov_type="HC3").bse for g in range(5)])


@pytest.mark.parametrize("noise", [1, 1e-5])
def test_anova_of_a_wide_factor(noise):
    rng, X, eta = design(6000, 2)
    frame = pd.DataFrame({"x": X[:, 0], "g": rng.integers(40, size=len(X)), "y": rng.normal(eta, noise)})
    expected = sm.stats.anova_lm(smf.ols("y ~ x + C(g)", frame).fit(), typ=2).F
    close(js.anova(js.lm("y ~ x + C(g)", frame)).stat, expected[["x", "C(g)"]])
