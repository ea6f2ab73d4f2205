import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats
from statsmodels.stats.multitest import multipletests
from support import central_difference, close, quietly, same_fit, sample, with_ones

import jaxstat as js


@pytest.fixture(scope="module")
def d():
    rng = np.random.default_rng(0)
    d = pd.DataFrame(dict(x=rng.normal(size=200), z=rng.uniform(1, 3, 200), g=rng.choice(list("abc"), 200)))
    d = d.assign(firm=rng.integers(0, 25, 200), flag=rng.random(200) < 0.4, n=rng.integers(1, 4, 200))
    return d.assign(y=rng.normal(d.x, d.z), k=rng.poisson(np.exp(0.4 * d.x)), b=1 * (rng.logistic(size=200) < d.x))


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "cluster"])
def test_sandwich_covariances_agree_with_statsmodels(d, cov):
    options = dict(cluster="firm") if cov == "cluster" else dict(cov=cov)
    fit = js.lm("y ~ x + z", d, weights="z", **options)
    peer = smf.wls("y ~ x + z", d, weights=d.z).fit(
        cov_type=cov, cov_kwds=dict(groups=d.firm) if cov == "cluster" else None
    )
    close(fit.cov, peer.cov_params())
    close([fit.f_test.stat, fit.test("x = 0, z = 0").stat], peer.fvalue)
    expanded = js.glm("k ~ x", d.loc[d.index.repeat(d.n)], family="poisson", link="sqrt", **options)
    same_fit(js.glm("k ~ x", d, family="poisson", link="sqrt", freq="n", **options), expanded)


def test_sandwiches_in_batches_groups_and_jit(d):
    X, Y, firm = d[["x", "z"]].to_numpy(), d[["k", "b"]].to_numpy().T, d.firm.to_numpy(float)
    firm[3] = np.nan
    alone = js.glm(X, Y[1], family="poisson", cluster=firm)
    assert alone.n_missing == 1 and "clustered" in str(alone)
    same_fit(js.glm(X, Y, family="poisson", cluster=firm)[1], alone)
    close(js.glm(X, Y, family="poisson", cluster=firm).se[1], alone.se)
    close(jax.jit(lambda firm: js.glm(X, Y[1], family="poisson", cluster=firm).se)(firm), alone.se)
    close(js.lm("y ~ x", d, by="g", cluster="firm").se[2], js.lm("y ~ x", d[d.g == "c"], cluster="firm").se)
    assert np.isnan(js.lm("y ~ I(x == x.max())", d, cov="HC3").se).all()
    assert np.isnan(js.lm("y ~ x + z", d, cluster="flag").test("x = 0, z = 0").pvalue)


def test_wald_tests_and_contrasts(d):
    fit, peer = (
        js.lm("y ~ C(g, contr.treatment(base='b')) + x * z", d),
        smf.ols("y ~ C(g, Treatment('b')) + x * z", d).fit(),
    )
    test = fit.test("x:z = -2*x + 1, (C(g, contr.treatment(base='b'))[T.a] - z) / 2 = 0")
    expected = peer.f_test((np.array([[0, 0, 0, 2, 0, 1], [0, 1, 0, 0, -1, 0]]), [1, 0]))
    close([test.stat, *test.df, test.pvalue], [expected.fvalue, 2, 194, expected.pvalue])
    contrast, expected = fit.contrast("x - 2*z + 3"), peer.t_test("x - 2*z = -3")
    close([*contrast.coef, *contrast.se, *contrast.pvalue], [expected.effect[0] + 3, *expected.sd[0], expected.pvalue])
    close(contrast.test().pvalue, expected.pvalue)
    close(fit.test("x = 0.5", alternative="greater").pvalue, stats.t.sf((fit.coef[3] - 0.5) / fit.se[3], 194))
    close(fit.test("0.5 = x", "less").pvalue, stats.t.sf((fit.coef[3] - 0.5) / fit.se[3], 194))
    assert "x - 2*z + 3" in str(contrast)


def test_inference_on_a_batch_is_each_members(d):
    X, Y = sample("binomial", "logit", members=(4,))
    Y[2] = X[:, 0] > 0
    with quietly():
        batch = js.glm(X, Y, family="binomial")

    def everything(fit):
        ratio, effects = fit.delta(lambda b: b[1] / b[2]), fit.marginal_effects()
        return [
            *(fit.test("x0 = x1, Intercept = 0").pvalue, fit.contrast([0, 1, -1]).confint(), ratio.coef, ratio.se),
            *(fit.odds_ratios(change=-2)[..., 0, :], effects.coef, effects.se, fit.influence()),
        ]

    for whole, alone in zip(everything(batch), everything(js.glm(X, Y[3], family="binomial")), strict=True):
        close(whole[3], alone)
        assert np.isnan(whole[2]).all()
    close(batch.confint(method="profile")[3], batch[3].confint(method="profile"))
    assert batch.contrast("x0").table().index.names == ["member", "term"]
    for traced, eager in zip(
        jax.jit(lambda y: everything(js.glm(X, y, family="binomial")))(Y[3]), everything(batch[3]), strict=True
    ):
        close(traced, eager)


def test_traced_delta_loses_only_what_depends_on_a_missing_coefficient():
    rng = np.random.default_rng(0)

    def products(X, y):
        fit = js.lm(X, y)
        return fit.delta(lambda b: b[1] * b[2] + b[0] * b[3]).coef, fit.delta(lambda b: b[4] ** 2).coef

    compiled = jax.jit(jax.vmap(products))
    for _ in range(30):
        X, y = rng.normal(size=(7, 30, 4)), rng.normal(size=(7, 30))
        X[::2, :, 3] = X[::2, :, 0]
        with quietly():
            b = js.lm(X, y).coef
        close(np.hstack(compiled(X, y)), np.c_[b[:, 1] * b[:, 2] + b[:, 0] * b[:, 3], b[:, 4] ** 2])


@pytest.mark.parametrize("options", [dict(cov="HC1"), dict(cluster=np.arange(40) % 9)])
def test_a_row_with_its_own_column_leaves_a_sandwich_no_test_of_every_coefficient(options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 40, 3))
    X[..., -1] = np.arange(40) == 3
    fits = js.lm(X, rng.normal(size=40), **options)
    assert np.isnan([fits.test(np.eye(4)).stat, [fit.test(np.eye(4)).stat for fit in fits]]).all()
    assert np.isnan(fits.region().half_axes).all()
    assert np.isnan(fits.pvalue[:, 3]).all() and np.isfinite(fits.pvalue[:, :3]).all()
    slopes = fits.coef[0, 1:3]
    close(fits.test(np.eye(4)[1:3]).stat[0], slopes @ np.linalg.solve(fits.cov[0, 1:3, 1:3], slopes) / 2)


def test_contrasts_are_finite_whenever_the_data_determine_them(d):
    with quietly():
        grouped = js.lm("y ~ g", d[(d.g != "a") | d.flag], by="flag")
        separated = js.glm("k ~ g", d.assign(k=d.k * (d.g != "a")), family="poisson")
    rest = d[(d.g != "a") & ~d.flag]
    found = grouped.contrast("g[T.c] - g[T.b], g[T.b]")
    close(np.c_[found.coef[0], found.se[0]], [js.lm("y ~ g", rest).table().iloc[1, :2], [np.nan, np.nan]])
    found = separated.contrast("g[T.c] - g[T.b], Intercept")
    close(found.coef, [js.glm("k ~ g", d[d.g != "a"], family="poisson").coef[1], -np.inf])
    assert np.isnan(separated.delta(lambda b: b[1] * b[2]).coef).all()
    far = js.lm("y ~ t", d.assign(t=np.round(d.x * 64) + 1.7e12))
    close(far.contrast([1, 1.7e12]).se, js.lm("y ~ t", d.assign(t=np.round(d.x * 64))).se[0])


def test_the_worked_odds_ratio_and_plug_in_values():
    fit = js.glm("k ~ x", dict(x=[0, 1], k=[500_000, 1e6 / (1 + np.exp(-0.1615))]), family="binomial", trials=1e6)
    close([fit.odds_ratios()[1, 0], fit.odds_ratios(change=5)[1, 0]], [1.175, 2.24], 2e-3)
    close(fit.odds_ratios(0.9, -2)[1, 1:], np.exp(-2 * fit.confint(0.9)[1, ::-1]))
    chance = fit.delta(lambda b: jax.nn.sigmoid(b[0] + b[1]))
    close([*chance.coef, *chance.se], [fit.fitted[1], np.sqrt(fit.fitted[1] * (1 - fit.fitted[1]) / 1e6)])


def test_marginal_effects_follow_the_formula(d):
    fit = js.glm("b ~ x * g + np.log(z) + I(x**2) + flag + C(n)", d, family="binomial", link="probit")
    effects = fit.marginal_effects()
    assert sorted(effects.names) == ["C(n)[T.2]", "C(n)[T.3]", "flag", "g[T.b]", "g[T.c]", "x", "z"]
    peer = smf.probit("b ~ x * g + np.log(z) + I(x**2) + flag + C(n)", d).fit(disp=0, tol=1e-12)
    changes = {
        "x": (dict(x=d.x + 1e-5), dict(x=d.x - 1e-5), 2e-5),
        "z": (dict(z=d.z + 1e-5), dict(z=d.z - 1e-5), 2e-5),
        "g[T.c]": (dict(g="c"), dict(g="a"), 1),
        "flag": (dict(flag=True), dict(flag=False), 1),
        "C(n)[T.3]": (dict(n=3), dict(n=1), 1),
    }
    for name, (high, low, width) in changes.items():
        above, below = (np.asarray(peer.predict(d.assign(**at), which="linear")) for at in (high, low))
        designs = [peer._transform_predict_exog(d.assign(**at))[0] for at in (high, low)]
        gradient = (stats.norm.pdf(above) @ designs[0] - stats.norm.pdf(below) @ designs[1]) / width / len(d)
        expected = [
            (stats.norm.cdf(above) - stats.norm.cdf(below)).mean() / width,
            np.sqrt(gradient @ peer.cov_params() @ gradient),
        ]
        close(effects.table().loc[name, ["coef", "se"]], expected, 1e-5)
    grouped = js.glm("b ~ bs(x, df=3) + flag", d, family="binomial", by="g").marginal_effects()
    close(
        grouped.coef[1], js.glm("b ~ poly(x, 3) + flag", d[d.g == "b"], family="binomial").marginal_effects().coef, 1e-6
    )


@pytest.mark.parametrize("options", [dict(link="cloglog"), dict(firth=True), dict(ridge=3.0)])
def test_influence_is_the_derivative_in_the_frequencies(options):
    X, y = sample("binomial", "logit", n=25)
    freq = np.r_[1e-4, np.ones(24)]

    def fit(freq):
        return js.glm(pd.DataFrame(X), y, family="binomial", freq=freq, **options)

    close(fit(freq).influence(), central_difference(lambda freq: fit(freq).coef, freq).T, 1e-5, 1e-8)


@pytest.mark.parametrize(("family", "link"), [("binomial", "probit"), ("poisson", "identity"), ("gamma", "log")])
def test_profile_limits_are_where_the_deviance_has_risen(family, link):
    X, y = sample(family, link, n=200)
    fit = js.glm(pd.DataFrame(X), y, family=family, link=link)
    critical = stats.f.isf(0.1, 1, fit.df_resid) if family == "gamma" else stats.chi2.isf(0.1, 1)
    for j, limits in enumerate(fit.confint(0.9, "profile")):
        others = pd.DataFrame(np.delete(with_ones(X), j, 1))
        for limit in limits:
            held = js.glm(others, y, family=family, link=link, intercept=False, offset=limit * with_ones(X)[:, j])
            close((held.deviance - fit.deviance) / fit.dispersion, critical, 1e-6)
        assert limits[0] < fit.coef[j] < limits[1]


def test_profile_limits_of_least_squares_and_of_a_separated_fit(d):
    fit = js.lm("y ~ x + g", d)
    close(fit.confint(method="profile"), fit.confint())
    with quietly():
        fit = js.glm("k ~ g", dict(g=[0, 0, 1, 1], k=[4, 6, 0, 0]), family="poisson")
    upper = optimize.brentq(lambda b: 20 * np.log1p(np.exp(b)) - stats.chi2.isf(0.05, 1), -9, 9)
    close(
        fit.confint(method="profile"),
        [js.glm("k ~ 1", dict(k=[4, 6]), family="poisson").confint(method="profile")[0], [-np.inf, upper]],
        1e-6,
    )


@pytest.mark.parametrize(("method", "theirs"), [("bh", "fdr_bh"), ("holm", "holm"), ("bonferroni", "bonferroni")])
def test_adjusted_pvalues(method, theirs):
    p = np.random.default_rng(0).random((3, 40)).round(2) ** 3
    p[1, 5] = np.nan
    seen = ~np.isnan(p)
    adjusted = js.adjust(p, method=method)
    close(adjusted[seen], multipletests(p[seen], method=theirs)[1])
    assert np.isnan(adjusted[1, 5])
    close(js.adjust(p, method=method, axis=1)[1], js.adjust(pd.Series(p[1]), method=method))
    close(jax.jit(lambda p: js.adjust(p, method=method))(jnp.asarray(p)), adjusted)


def covers(limits, truth, level=0.9):
    hits = (limits[..., 0] <= truth) & (truth <= limits[..., 1])
    close(hits.mean(0), level, 0, 3 * np.sqrt(level * (1 - level) / len(hits)))


def test_intervals_cover_at_their_level():
    rng = np.random.default_rng(4)
    x, firm = rng.normal(size=600), np.arange(1800) // 3
    covers(js.lm(x[:8], 2 * x[:8] + rng.normal(size=(3000, 8))).confint(0.9), [0, 2])
    covers(js.lm(x, 2 * x + x * rng.normal(size=(2000, 600)), cov="HC3").confint(0.9), [0, 2])
    shared = rng.normal(size=(1000, 600))[:, firm]
    covers(js.lm(x[firm], shared + rng.normal(size=shared.shape), cluster=firm).confint(0.9), 0)
    counts = js.glm(x[:150], rng.poisson(np.exp(1 + 0.5 * x[:150]), (1000, 150)), family="poisson")
    covers(counts.confint(0.9, "profile"), [1, 0.5])
    covers(counts.delta(lambda b: b[0] / b[1]).confint(0.9), 2)
    covers(counts.marginal_effects().confint(0.9), 0.5 * np.exp(1 + 0.5 * x[:150]).mean())
    covers(counts.contrast("Intercept - 2*x0").confint(0.9), 0)


BAD_CALLS = {
    "no coefficient 'incme'; did you mean 'income'": lambda fit: fit.test("incme = 0"),
    "not a linear expression": lambda fit: fit.contrast("age * income"),
    "follows from the others": lambda fit: fit.test("age = 0, 2*age = 0"),
    "one row": lambda fit: fit.test("age = 0, income = 0", alternative="less"),
    "alternative='greater'": lambda fit: fit.test("age > 0"),
    "a column for each of the 3": lambda fit: fit.contrast([1, -1]),
    "cannot be traced": lambda fit: fit.delta(lambda b: np.exp(b[1])),
    "logit link": lambda fit: fit.odds_ratios(),
    "trusts the likelihood": lambda fit: fit.confint(method="profile"),
    "theta belongs": lambda fit: fit.theta,
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_requests_name_their_cause(message):
    fit = js.glm("tv_news ~ age + income", js.datasets.election(), family="poisson", cov="HC0")
    with pytest.raises(js.DataError, match=message):
        BAD_CALLS[message](fit)
