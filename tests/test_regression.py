import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close, same_fit, sample, with_ones

import jaxstat as js

links = sm.families.links
PEERS = {
    ("binomial", "logit"): sm.families.Binomial(),
    ("binomial", "probit"): sm.families.Binomial(links.Probit()),
    ("binomial", "cloglog"): sm.families.Binomial(links.CLogLog()),
    ("poisson", "log"): sm.families.Poisson(),
    ("poisson", "sqrt"): sm.families.Poisson(links.Sqrt()),
    ("gamma", "log"): sm.families.Gamma(links.Log()),
    ("gaussian", "log"): sm.families.Gaussian(links.Log()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "link"), PEERS)
def test_glm_agrees_with_statsmodels(family, link):
    X, y = sample(family, link)
    rng = np.random.default_rng(3)
    weights, offset = rng.uniform(0.5, 2, len(y)), rng.normal(0, 0.02, len(y))
    fit = js.glm(X, y, family=family, link=link, weights=weights, offset=offset, cov="expected")
    peer = sm.GLM(y, with_ones(X), PEERS[family, link], var_weights=weights, offset=offset).fit(tol=1e-15)
    for ours, theirs in [
        (fit.coef, peer.params),
        (fit.se, peer.bse),
        (fit.deviance, peer.deviance),
        (fit.null_deviance, peer.null_deviance),
        (fit.dispersion, peer.scale),
        (fit.fitted, peer.fittedvalues),
        (fit.residuals("pearson"), peer.resid_pearson),
        (fit.residuals("deviance"), peer.resid_deviance),
        (fit.predict(X[:4], offset=0.1), peer.predict(with_ones(X[:4]), offset=np.full(4, 0.1))),
    ]:
        close(ours, theirs, 1e-6, 1e-7)


@pytest.mark.parametrize("formula", ["invest ~ value * capital", "invest ~ 0 + value", "invest ~ 0 + firm + value"])
def test_lm_agrees_with_statsmodels(formula):
    d = js.datasets.investment()
    fit, peer = js.lm(formula, d, weights="capital"), smf.wls(formula, d, weights=d.capital).fit()
    table = fit.table(0.9).loc[peer.params.index]
    close(table, np.c_[peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)], 1e-7, 1e-30)
    close(
        [fit.r2, fit.adj_r2, fit.rss, fit.ess, fit.loglik],
        [peer.rsquared, peer.rsquared_adj, peer.ssr, peer.ess, peer.llf],
    )
    close(
        [fit.f_test.stat, *fit.f_test.df, fit.f_test.pvalue], [peer.fvalue, peer.df_model, peer.df_resid, peer.f_pvalue]
    )
    close(fit.aic, peer.aic + 2)
    assert ("about zero" in str(fit)) == (formula == "invest ~ 0 + value")


def test_the_coupon_example():
    d = dict(dollars=[5, 10, 15, 20, 30], redeemed=[55, 74, 95, 122, 144])
    fit = js.glm("redeemed ~ dollars", d, family="binomial", trials=200)
    close([*fit.coef, *fit.se, fit.deviance], [-1.296363, 0.07884585, 0.1451670, 0.008182170, 2.170907], 1e-6)
    assert fit.nobs == 5 and fit.fitted.max() < 1


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
def test_freq_is_repeated_rows_and_weight_zero_is_no_row(family):
    X, y = sample(family, "log")
    rng = np.random.default_rng(5)
    freq, weights = rng.integers(0, 4, len(y)), rng.integers(0, 3, len(y))
    d = pd.DataFrame(dict(a=X[:, 0], b=X[:, 1], y=y, freq=freq, w=weights))
    expanded = d.loc[d.index.repeat(freq)].query("w > 0")
    fields = ("coef", "se", "pvalue", "loglik", "bic", "nobs", "df_resid", "deviance", "null_deviance")
    fit = js.glm("y ~ a + b", d, family=family, freq="freq", weights="w")
    same_fit(fit, js.glm("y ~ a + b", expanded, family=family, weights="w"), fields)


def test_missing_rows_are_dropped_and_keep_their_places():
    X, y = sample("poisson", "log")
    weights, offset = np.ones(len(y)), np.zeros(len(y))
    X[1, 0] = y[4] = weights[7] = offset[9] = np.nan
    kept = ~np.isin(np.arange(len(y)), [1, 4, 7, 9])
    fit = js.glm(X, y, family="poisson", weights=weights, offset=offset)
    clean = js.glm(X[kept], y[kept], family="poisson")
    same_fit(fit, clean, ("coef", "se", "loglik", "nobs", "null_deviance"))
    assert fit.n_missing == 4 and "4 rows dropped" in str(fit)
    close(fit.fitted[kept], clean.fitted)
    assert np.isnan(fit.fitted[~kept]).all() and np.isnan(fit.residuals()[~kept]).all()


@pytest.mark.parametrize("spoil", ["nothing", "missing", "far origin", "rare dummy", "aliased"])
def test_a_tall_fit_is_exact(spoil):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(90_000, 6))
    y = rng.poisson(np.exp(0.2 * X[:, 0]))
    if spoil == "rare dummy":
        X[:, 1] = np.isin(np.arange(len(y)), [5, 6, 7, 8, 9])
    peer = sm.Poisson(y[3:], with_ones(X[3:])).fit(disp=0, tol=1e-13)
    if spoil == "missing":
        X[:3, 2] = np.nan
    else:
        X, y = X[3:], y[3:]
    if spoil == "aliased":
        with pytest.warns(js.FitWarning, match="x6"):
            fit = js.glm(np.c_[X, X[:, 0] - X[:, 3]], y, family="poisson")
    else:
        fit = js.glm(X + 1e6 * (spoil == "far origin"), y, family="poisson")
    close(fit.coef[1:7], peer.params[1:], 1e-8, 1e-11)
    close(fit.se[1:7], peer.bse[1:], 1e-7)
    close(fit.loglik, peer.llf, 1e-10)


def test_many_columns():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(900, 60)), rng.integers(0, 2, (2, 900))
    peer = sm.Logit(y[1], with_ones(X)).fit(disp=0, tol=1e-13)
    for fit in (js.glm(X, y[1], family="binomial"), js.glm(X, y, family="binomial")[1]):
        close(np.c_[fit.coef, fit.se], np.c_[peer.params, peer.bse])


def test_simultaneous_limits():
    from scipy import stats

    fit = js.lm("invest ~ value + capital", js.datasets.investment())
    close((fit.confint(0.9, "bonferroni")[:, 1] - fit.coef) / fit.se, stats.t.isf(0.1 / 6, 217))
    close((fit.confint(0.9, "scheffe")[:, 1] - fit.coef) / fit.se, np.sqrt(3 * stats.f.isf(0.1, 3, 217)))


def test_a_result_is_unaffected_by_later_changes_to_the_input():
    X, y = sample("poisson", "log")
    expected = js.glm(X.copy(), y.copy(), family="poisson")
    fit = js.glm(X, y, family="poisson")
    X[:], y[:] = 0, 1
    same_fit(fit, expected, ("loglik", "fitted"))
    with pytest.raises(AttributeError):
        fit.coef = 0
    with pytest.raises(ValueError, match="read-only"):
        fit.coef[0] = 0


@pytest.mark.parametrize("change", [lambda X: X.__setitem__((7, 3), 0), lambda X: np.random.default_rng(0).shuffle(X)])
def test_a_large_input_that_was_changed_is_refused(change):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(220_000, 10))
    fit = js.lm(X, rng.normal(size=len(X)))
    assert np.isfinite(fit.r2)
    change(X)
    assert np.isfinite(fit.se).all()
    with pytest.raises(js.DataError, match="X was changed"):
        fit.residuals()


def test_results_survive_pickle_and_copy():
    d = js.datasets.investment()
    for fit in (
        js.glm("invest ~ np.log(value) + center(capital) + firm", d, family="gamma", link="log"),
        js.lm("invest ~ value", d, by="firm"),
    ):
        for twin in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
            assert str(twin) == str(fit)
            close(twin.predict(d.iloc[::40]), fit.fitted[::40])


def test_single_precision():
    X, y = sample("binomial", "logit", n=2000)
    exact, single = (js.glm(X + 100, y, family="binomial", dtype=dtype) for dtype in ("float64", "float32"))
    assert single.coef.dtype == single.se.dtype == np.float32
    close((single.coef - exact.coef) / exact.se, 0, atol=0.01)
    close(single.se, exact.se, 1e-3)


def test_the_table_has_its_statistics_as_text_and_html():
    fit = js.glm("vote ~ age", js.datasets.election(), family="binomial")
    for text in (str(fit), str(fit.summary()), fit._repr_html_()):
        assert all(
            part in text for part in ("Intercept", f"{fit.coef[1]:.5g}", f"{fit.aic:.6g}", "944", "null deviance")
        )
    assert list(fit.table().columns) == ["coef", "se", "stat", "pvalue", "lower", "upper"]
    assert fit.table().index.name == "term"
