"""Regions, intervals, diagnostics and tests between nested models."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.outliers_influence import variance_inflation_factor
from support import central_difference, close, quietly, sample, with_ones

import jaxstat as js

REPS = 4000
MARGIN = 3 * np.sqrt(0.9 * 0.1 / REPS)


def frame(seed=0, n=90):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(dict(x=rng.normal(size=n), g=rng.choice(list("abc"), n), h=rng.choice(list("uv"), n)))
    d["y"] = d.x + (d.g == "b") + rng.normal(size=n)
    return d.assign(k=rng.poisson(np.exp(d.y / 2)), z=rng.normal(size=n) + d.x, w=rng.uniform(1, 3, n))


def test_worked_values():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(with_ones(rng.normal(size=(50, 11))))[0]
    X, y = basis[:, 1:11], np.sqrt(0.6) * basis[:, 1] + np.sqrt(0.4) * basis[:, 11]
    for test in (js.lm(X, y).f_test, js.compare(js.lm(X[:, :0], y), js.lm(X, y))):
        close([test.stat, *test.df], [5.85, 10, 39])
        assert str(test).startswith("F = 5.85 on 10 and 39 degrees of freedom")
    coupons = dict(dollars=[5, 10, 15, 20, 30], redeemed=[55, 74, 95, 122, 144])
    fit = js.glm("redeemed ~ dollars", coupons, family="binomial", trials=200)
    close([*fit.coef, *fit.se, fit.deviance], [-1.296363, 0.07884585, 0.1451670, 0.008182170, 2.170907], 1e-6)
    x = np.arange(6.0)
    fit = js.glm(x, 1 / (1 + np.exp(3 - 1.2 * x)), family="binomial")
    chance = fit.predict([5.0])[0]
    close([chance, 100 * chance * (1 - chance)], [0.95257, 4.52], 1e-3)
    fit = js.glm(x, 1 / (1 + np.exp(-0.1615 * x)), family="binomial")
    close([fit.odds_ratios(change=change)[1, 0] for change in (1, 5)], [1.175, 2.24], 2e-3)


def test_regions_and_bands_cover_and_tests_hold_their_size():
    rng = np.random.default_rng(1)
    X, new, beta = rng.normal(size=(14, 3)) + 2, rng.normal(size=(25, 3)) * 3, np.array([1.0, 2, 0, 0])
    Y = with_ones(X) @ beta + rng.normal(size=(REPS, 14))
    fit, mean = js.lm(X, Y), with_ones(new) @ beta
    future = mean + rng.normal(size=(REPS, 25))

    def holds(limits, truth):
        return (limits[..., 0] <= truth) & (truth <= limits[..., 1])

    close(fit.region(level=0.9).contains(beta).mean(), 0.9, atol=MARGIN)
    close(fit.region(["x0", "x2"], 0.9).contains(beta[[1, 3]]).mean(), 0.9, atol=MARGIN)
    for kind, truth in (("mean", mean), ("observation", future)):
        close(holds(fit.interval(new, kind, 0.9), truth)[:, 0].mean(), 0.9, atol=MARGIN)
        for method in ("bonferroni", "scheffe"):
            assert holds(fit.interval(new, kind, 0.9, method), truth).all(1).mean() > 0.9 - MARGIN
    for method in ("bonferroni", "scheffe"):
        assert holds(fit.confint(0.9, method), beta).all(1).mean() > 0.9 - MARGIN
    close((js.compare(js.lm(X[:, 0], Y), fit).pvalue < 0.1).mean(), 0.1, atol=MARGIN)
    close((js.anova(fit).xs("x1", level="term").pvalue < 0.1).mean(), 0.1, atol=MARGIN)

    X = rng.normal(size=(600, 2))
    Y = rng.poisson(np.exp(1 + X[:, 0] / 2), (REPS, 600))
    fit = js.glm(X, Y, family="poisson")
    close(fit.region(level=0.9).contains([1, 0.5, 0]).mean(), 0.9, atol=MARGIN)
    band = fit.interval(new[:, :2], level=0.9, method="scheffe")
    assert holds(band, np.exp(1 + new[:, 0] / 2)).all(1).mean() > 0.9 - MARGIN
    close((js.compare(js.glm(X[:, 0], Y, family="poisson"), fit).pvalue < 0.1).mean(), 0.1, atol=MARGIN)


def test_intervals_with_weights_gaps_and_groups():
    d = frame()
    theirs = smf.wls("y ~ x + g", d, weights=d.w).fit().get_prediction(d[:5], weights=d.w[:5])
    fit = js.lm("y ~ x + g", d, weights="w")
    close(fit.interval(d[:5], "observation"), theirs.conf_int(obs=True))
    close(fit.interval(kind="observation")[:5], theirs.conf_int(obs=True))
    with pytest.raises(js.DataError, match="pass weights="):
        fit.interval(d[["x", "g"]], "observation")
    with pytest.raises(js.DataError, match="least squares"):
        js.glm("k ~ x", d, family="poisson").interval(d, "observation")
    with quietly():
        aliased = js.lm("y ~ x + twin", d.assign(twin=2 * d.x)).interval(dict(x=[1, 1, np.nan], twin=[2, 3, 0]))
    close(aliased[0], js.lm("y ~ x", d).interval(dict(x=[1]))[0])
    assert np.isnan(aliased[1:]).all()
    grouped, alone = js.lm("y ~ x", d, by="g"), js.lm("y ~ x", d[d.g == "b"])
    close(
        grouped.interval(d, "observation", method="bonferroni")[d.g == "b"],
        alone.interval(None, "observation", 0.95, "bonferroni"),
    )
    for name in ("leverage", "cooks_distance"):
        close(getattr(grouped, name)[d.g == "b"], getattr(alone, name))
    close(grouped.residuals("studentized")[d.g == "b"], alone.residuals("studentized"))
    close(js.anova(grouped).loc["b"], js.anova(alone))


def test_a_band_that_crosses_the_links_edge():
    fit = js.glm(np.arange(6.0), [1, 1.5, 1.2, 3, 2, 9], family="gamma")
    low, high = fit.interval([5.0])[0]
    assert low < fit.predict([5.0]) and high > 9
    assert fit.interval([5.3], level=0.999)[0, 1] == np.inf


@pytest.mark.parametrize(("family", "link"), [("gaussian", "Identity"), ("binomial", "Probit"), ("gamma", "Log")])
def test_diagnostics_are_statsmodels(family, link):
    X, y = sample(family, link.lower())
    X[:, 1] += X[:, 0]
    fit = js.glm(X, y, family=family, link=link.lower())
    model = getattr(sm.families, family.title())(getattr(sm.families.links, link)())
    theirs = sm.GLM(y, with_ones(X), model).fit(tol=1e-13)
    influence = theirs.get_influence(observed=False)
    close(fit.leverage, influence.hat_matrix_diag, 1e-6)
    close(fit.cooks_distance, influence.cooks_distance[0], 1e-5)
    close(fit.residuals("standardized"), theirs.resid_deviance / np.sqrt(theirs.scale * (1 - fit.leverage)), 1e-5)
    cov = theirs.cov_params()[1:, 1:]
    close(fit.vif, np.diag(np.linalg.inv(cov)) * np.diag(cov), 1e-6)
    if family == "gaussian":
        close(fit.residuals("studentized"), sm.OLS(y, with_ones(X)).fit().get_influence().resid_studentized_external)
        close(js.lm(X + 1e7, y).vif[0], variance_inflation_factor(with_ones(X), 1), 1e-6)
        close(js.lm(X + 100, y).condition_number, np.linalg.cond(with_ones(X + 100)))


def test_repeated_rows_and_a_row_of_leverage_one():
    d = frame().assign(f=np.arange(90) % 3, alone=np.arange(90) == 1)
    for formula, family in (("y ~ x + z + alone", "gaussian"), ("I(k + 1) ~ x + z + alone", "poisson")):
        short = js.glm(formula, d, family=family, freq="f")
        long = js.glm(formula, d.loc[d.index.repeat(d.f)], family=family)
        for read in (lambda f: f.leverage, lambda f: f.cooks_distance, lambda f: f.residuals("studentized")):
            close(read(short).repeat(d.f), read(long))
        close(short.vif, long.vif)
        assert long.leverage[0] == 1 and list(np.flatnonzero(np.isnan(long.cooks_distance))) == [0]
    assert np.isnan(js.lm(d.x, 2 * d.x + 1).residuals("standardized")).all()


def test_it_all_runs_in_batches_and_under_jit_and_grad():
    X, Y = sample("gaussian", "identity", 25, members=(3,))

    def everything(X, y):
        fit = js.lm(X, y)
        region, test = fit.region(), js.compare(js.lm(X[:, :1], y), fit)
        rows = (fit.leverage, fit.cooks_distance, fit.residuals("studentized"), fit.residuals("standardized"))
        others = (fit.vif, fit.condition_number, region.half_axes, region.directions, test.pvalue)
        return (*rows, *others, fit.interval(X[:4], "observation", method="scheffe"))

    singles = [np.array(values) for values in zip(*(everything(X, y) for y in Y), strict=True)]
    for results in (everything(X, Y), jax.jit(jax.vmap(everything, (None, 0)))(X, Y)):
        for ours, expected in zip(results, singles, strict=True):
            close(ours, expected)

    def total(X):
        fit = js.lm(X, Y[0])
        return (
            fit.cooks_distance.sum() + fit.vif[0] + fit.interval(X[:2], "observation").sum() + fit.region().half_axes[0]
        )

    close(jax.jit(jax.grad(total))(X), central_difference(total, X), 1e-5, 1e-7)


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_anova_is_statsmodels_whatever_the_coding(kind):
    d = frame()
    d.loc[4, "x"] = np.nan
    table = js.anova(js.lm("y ~ C(g, contr.treatment(base='b')) * h + center(x)", d), kind)
    theirs = sm.stats.anova_lm(smf.ols("y ~ C(g, Sum) * C(h, Sum) + x", d).fit(), typ=kind)
    theirs = theirs.loc[["C(g, Sum)", "C(h, Sum)", "x", "C(g, Sum):C(h, Sum)"]]
    # statsmodels puts the interaction before the number.
    shown = slice(2 if kind == 1 else 4)
    close(table[["df", "sum_sq", "stat", "pvalue"]][shown], theirs[["df", "sum_sq", "F", "PR(>F)"]][shown])


def test_anova_of_a_batch_and_with_empty_cells():
    d = frame().query("not (g == 'a' and h == 'u')")
    with quietly():
        batch = js.anova(js.glm("k + I(k // 2) ~ g * h + x", d, family="poisson"))
        single = js.anova(js.glm("k ~ g * h + x", d, family="poisson"))
        last = js.compare(*(js.glm(f, d, family="poisson") for f in ("k ~ g + h + x", "k ~ g * h + x")))
    close(batch.loc["k"], single)
    close(single.loc["g:h"], [1, last.stat, last.pvalue])


def test_a_sandwich_gives_wald_tests():
    d = frame().assign(firm=np.arange(90) % 15)
    for options in (dict(cov="HC3"), dict(cluster="firm", family="poisson")):
        big = js.glm("k ~ x + z + g", d, **options)
        expected = big.test("g[T.b] = 0, g[T.c] = 0")
        close(js.compare(js.glm("k ~ x + z", d, **options), big).pvalue, expected.pvalue)
        for kind in (1, 2, 3):
            close(js.anova(big, kind).loc["g", ["stat", "pvalue"]], [expected.stat, expected.pvalue])
        tied = js.glm("k ~ I(x + z) + g", d, offset=0.1 * d.x, **options)
        close(js.compare(tied, big).stat, big.test("x - z = 0.1").stat)


def test_likelihoods_and_other_spellings_are_compared():
    d = frame()

    def fit(*columns):
        def loglik(beta, row):
            return row[1] * (row[0] @ beta) - jnp.exp(row[0] @ beta)

        return js.mle(loglik, np.zeros(len(columns) + 1), (with_ones(d[list(columns)]), d.k.to_numpy()))

    expected = js.compare(*(js.glm(f, d, family="poisson") for f in ("k ~ x", "k ~ x + z + w")))
    close(js.compare(fit("x"), fit("x", "z", "w")), expected)
    assert expected.pvalue == pytest.approx(stats.chi2.sf(expected.stat, 2))
    with pytest.raises(js.DataError, match="not nested"):
        js.compare(fit("x"), fit("w"))
    spline = js.compare(js.lm("y ~ I(x * 1e6 + 1e9)", d), js.lm("y ~ 0 + g + bs(x, df=4)", d))
    close(spline.stat, js.compare(js.lm("y ~ x", d), js.lm("y ~ g + bs(x, df=4)", d)).stat)


@pytest.mark.parametrize(
    ("small", "big", "message"),
    [
        ("y ~ x", "y ~ z + g", "not nested"),
        ("y ~ x", "y ~ I(x + z / 1000) + g", "not nested"),
        ("y ~ x + g", "y ~ x", "smaller model comes first"),
        ("y ~ x", "y ~ I(2 * x)", "same number of parameters"),
        ("y ~ x", "y ~ x + holed", "different rows"),
        ("y ~ x", "k ~ x + z", "responses differ"),
    ],
)
def test_models_that_cannot_be_compared(small, big, message):
    d = frame().assign(holed=lambda d: d.z.where(d.index > 0))
    with pytest.raises(js.DataError, match=message):
        js.compare(js.lm(small, d), js.lm(big, d))


def test_large_means_and_exact_fits():
    d = frame().assign(t=1.7e9 + np.arange(90))
    far, near = js.lm("y ~ t + x", d), js.lm("y ~ I(t - 1.7e9) + x", d)
    close(far.test().stat, near.test().stat, 1e-6)
    close(far.region().half_axes.prod(), near.region().half_axes.prod(), 1e-5)
    assert far.region().contains(far.coef) and not far.region().contains(far.coef + np.array([1, 0, 0]))
    close(js.lm(d[["t", "x"]].assign(Intercept=1.0), d.y).vif, near.vif, 1e-6)
    with pytest.raises(js.DataError, match="not nested"):
        js.compare(js.lm("y ~ 0 + t", d), js.lm("y ~ z", d))
    exact = js.lm("I(1 + 2 * x) ~ I(x + 1000) + z", d)
    assert np.isnan(js.anova(exact).pvalue).all() and np.isnan(exact.cooks_distance).all()
    assert np.isnan(js.glm("k ~ w", d.assign(k=d.w**2), family="poisson", link="identity").interval(dict(w=[-9]))).all()


def test_type_3_contrasts_are_over_the_levels_in_use():
    d = frame().assign(side=lambda d: (d.g == "c") | (d.index < 40), yes=lambda d: d.h == "u")
    with quietly():
        expected = js.anova(js.lm("y ~ g * x", d[~d.side]), 3)
        close(js.anova(js.lm("y ~ g * x", d, by="side"), 3).loc[False], expected)
        close(js.anova(js.lm("y ~ g * x", d, freq=~d.side), 3), expected)
        separated = js.glm("k ~ g + x", d.assign(k=d.k * (d.g != "c")), family="poisson", cov="HC0")
    close(js.anova(js.lm("y ~ yes * x", d), 3).stat, js.anova(js.lm("y ~ h * x", d), 3).stat)
    close(js.anova(separated).stat, [np.nan, separated.test("x = 0").stat])
