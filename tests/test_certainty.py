"""No default claims more certainty than the data hold: few clusters, variances of zero, and a mean's limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxstat as js


def trial(clusters=6, size=20, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(clusters), size)
    d = pd.DataFrame({"g": g, "arm": g % 2, "x": rng.normal(size=len(g)), "z": rng.normal(size=len(g))})
    d["y"] = d.arm + d.x + rng.normal(size=clusters)[g] + rng.normal(size=len(g))
    return d.assign(count=rng.poisson(np.exp(0.3 * d.y)), yes=d.y > d.y.median(), size=np.exp(d.y / 4))


def least_squares(p, row):
    return -((row["y"] - p[0] - p[1] * row["arm"]) ** 2) / 2


MODELS = {
    "lm": lambda right, d, **options: js.lm(f"y ~ {right}", d, **options),
    "poisson": lambda right, d, **options: js.glm(f"count ~ {right}", d, family="poisson", **options),
    "probit": lambda right, d, **options: js.glm(f"yes ~ {right}", d, family="binomial", link="probit", **options),
    "gamma": lambda right, d, **options: js.glm(f"size ~ {right}", d, family="gamma", link="log", **options),
    "quantreg": lambda right, d, **options: js.quantreg(f"y ~ {right}", d, **options),
    "mle": lambda right, d, **options: js.mle(least_squares, np.zeros(2), d, **options),
}


@pytest.mark.parametrize("model", MODELS)
def test_clustered_tests_and_limits_have_one_degree_fewer_than_clusters(model):
    d = trial(7)
    # A cluster with no row in use does not count.
    fit, t = MODELS[model]("arm + x + z", d, cluster="g", weights=1.0 * (d.g < 6)), stats.t(5)
    assert fit.n_clusters == 6 and "6 clusters" in fit.summary()
    assert_allclose(fit.pvalue, 2 * t.sf(abs(fit.coef / fit.se)), rtol=1e-8)
    assert_allclose(fit.confint(0.9)[:, 1], fit.coef + t.ppf(0.95) * fit.se, rtol=1e-8)
    rows = np.eye(len(fit.names))[-2:]
    test, square = fit.test(rows), fit.coef[-2:] @ np.linalg.solve(fit.cov[-2:, -2:], fit.coef[-2:])
    assert test.df == (2, 5)
    assert_allclose([test.stat, test.pvalue], [square / 2, stats.f(2, 5).sf(square / 2)], rtol=1e-7)
    assert_allclose(fit.contrast(rows).pvalue, fit.pvalue[-2:], rtol=1e-8)
    if model != "mle":
        nested = js.compare(MODELS[model]("arm", d, cluster="g", weights=1.0 * (d.g < 6)), fit)
        assert nested.df == (2, 5)
        assert_allclose(nested.pvalue, test.pvalue, rtol=1e-6)
        assert_allclose(js.anova(fit).pvalue, fit.pvalue[1:], rtol=1e-6)


def test_clustered_least_squares_agrees_with_statsmodels():
    d = trial(8)
    fit = js.lm("y ~ arm + x", d, cluster="g")
    theirs = smf.ols("y ~ arm + x", d).fit(cov_type="cluster", cov_kwds={"groups": d.g}, use_t=True)
    assert_allclose(fit.pvalue, theirs.pvalues, rtol=1e-8)
    assert fit.f_test.df == (2, 7)
    assert_allclose(fit.f_test.pvalue, stats.f(2, 7).sf(theirs.fvalue), rtol=1e-8)
    means = theirs.get_prediction(d[:3])
    assert_allclose(fit.interval(d[:3]).T, stats.t(7, means.predicted_mean, means.se_mean).interval(0.95), rtol=1e-8)
    screened = js.screen(js.lm("y ~ arm", d, cluster="g"), d[["x"]])
    assert_allclose(screened.pvalue, fit.pvalue[2:], rtol=1e-8)


def test_each_member_counts_its_own_clusters():
    d = trial(9).assign(site=lambda d: d.g < 4)
    grouped = js.lm("y ~ x", d, cluster="g", by="site")
    assert grouped.n_clusters.tolist() == [5, 4] and "4 to 5 clusters" in grouped.summary()
    assert_allclose(grouped.pvalue[1], js.lm("y ~ x", d[d.site], cluster="g").pvalue)
    traced = jax.jit(lambda y: js.lm(d.x.to_numpy(), y, cluster=d.g.to_numpy()).pvalue)(d.y.to_numpy())
    assert_allclose(traced, js.lm("y ~ x", d, cluster="g").pvalue, rtol=1e-7)


@pytest.mark.parametrize("size", [15, 40_001])
@pytest.mark.parametrize("model", MODELS)
def test_one_cluster_in_each_arm_gives_no_test(model, size):
    fit = MODELS[model]("arm", trial(2, size, 3), cluster="g")
    assert fit.status == js.Status.OK and np.isfinite(fit.coef).all()
    assert model == "quantreg" or np.isnan(fit.se).all()
    for values in (fit.stat, fit.pvalue, fit.confint(), fit.test().pvalue, fit.contrast([0, 1]).confint()):
        assert np.isnan(values).all()
    assert "zero by construction" in fit.summary()
    assert model != "lm" or np.isnan([fit.f_test.pvalue, *js.anova(fit).pvalue, *fit.interval().ravel()]).all()


@pytest.mark.parametrize("model", ["lm", "poisson", "gamma"])
@pytest.mark.parametrize("right", ["level", "0 + level"])
def test_only_what_rests_on_one_cluster_or_one_row_lacks_a_test(model, right):
    d = trial(6).assign(count=lambda d: d["count"] + 1)
    alone = [d.g == 0, d.index == 0]
    for is_alone, options in zip(alone, [{"cluster": "g"}, {"cov": "HC1"}], strict=True):
        fit = MODELS[model](right, d.assign(level=np.where(is_alone, "a", "b")), **options)
        assert np.isnan(fit.pvalue).tolist() == [True, right == "level"]
        assert np.isnan(fit.interval({"level": ["a", "b"]})).all(1).tolist() == [True, False]


@pytest.mark.parametrize("model", ["lm", "poisson", "probit", "gamma", "quantreg", "firth"])
def test_a_covariate_lends_a_lone_cluster_no_test(model):
    fit_of = MODELS.get(
        model, lambda right, d, **options: js.glm(f"yes ~ {right}", d, family="binomial", firth=True, **options)
    )
    d = trial(6, 60, 4).assign(treated=lambda d: d.g == 5, yes=lambda d: d.x + d.z > 0)
    for right, rows, untested in [("arm + x", d.g < 2, 2), ("C(g) + x", d.g >= 0, 6)]:
        fit = fit_of(right, d[rows], cluster="g")
        assert np.isnan(fit.pvalue).tolist() == [True] * untested + [False] and "zero by construction" in fit.summary()
    fit = fit_of("treated + x", d, cluster="g")
    assert np.isnan(fit.confint()).all(1).tolist() == [False, True, False]
    assert np.isfinite(fit_of("arm + x", d, cluster="g").pvalue).all()
    if model == "lm":
        assert np.isnan([fit.f_test.pvalue, js.anova(fit).pvalue["treated"]]).all()
        X, y, g = (d[columns].to_numpy(float) for columns in (["treated", "x"], "y", "g"))
        assert_allclose(jax.jit(lambda y: js.lm(X, y, cluster=g).pvalue)(y), fit.pvalue, rtol=1e-7)
        assert_allclose(js.lm(X, np.stack([y, -y]), cluster=g).pvalue, [fit.pvalue] * 2, rtol=1e-7)
        with pytest.warns(js.FitWarning):
            limits = js.bootstrap(js.lm(X, y), 200, seed=1, kind="wild", cluster=g).confint()
        assert np.isnan(limits).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("options", [{"cov": "HC0"}, {"cluster": "g"}])
def test_a_likelihood_gives_no_test_for_a_parameter_of_one_cluster_or_row(options):
    d = trial()
    fit = MODELS["mle"]("", d.assign(arm=1.0 * (d.g == 2 if "cluster" in options else d.index == 2)), **options)
    assert np.isfinite(fit.se).all() and np.isnan(fit.pvalue).tolist() == [False, True]


def test_an_exact_median_regression_has_no_tests():
    d = trial()
    assert np.isnan(js.quantreg("y ~ x + z", d.assign(y=1 + 2 * d.x)).pvalue).all()


def test_a_simulation_counts_no_limits_that_the_fits_lack():
    g = np.arange(40) // 8
    study = js.simulate(
        lambda key: jax.random.normal(key, (40,)), lambda y: js.lm(1.0 * (g == 0), y, cluster=g), 50, truth=0, seed=1
    )
    assert np.isnan(study.coverage).tolist() == np.isnan(study.power).tolist() == [False, True]


def test_a_small_variance_is_not_taken_for_none():
    rng = np.random.default_rng(1)
    level = np.repeat([0, 1], 50)
    y = 1e3 + rng.normal(size=100) * np.where(level, 1, 1e-5)
    fit = js.lm("y ~ 0 + C(level)", {"y": y, "level": level}, cov="HC0")
    assert_allclose(fit.se, [y[:50].std() / 50**0.5, y[50:].std() / 50**0.5], rtol=1e-4)
    x = np.arange(30.0)
    assert np.isfinite(js.lm(x, 1 + x + 1e-11 * rng.normal(size=30)).confint()).all()


@pytest.mark.parametrize("seed", range(25))
def test_an_exact_fit_keeps_its_errors_and_has_no_tests(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.choice([8, 40, 3000]), rng.integers(2, 5)
    X = rng.normal(size=(n, p)) * 10.0 ** rng.integers(-3, 4, p) + rng.choice([0, 100.0])
    slopes = np.r_[0, rng.normal(size=p - 1)] / X.std(0)
    eta, offset = (X - X.mean(0)) @ slopes / 3, [None, rng.normal(size=n)][seed % 2]
    y = eta + (0 if offset is None else offset)
    fits = [js.lm(X, y, offset=offset), js.lm(X, y, offset=offset, cov="HC1")]
    fits += [js.glm(X, np.exp(y + 3), offset=offset, family=name, link="log") for name in ("gamma", "quasipoisson")]
    for fit in fits:
        assert fit.status == js.Status.OK and (fit.se * np.r_[0, X.std(0)] < 1e-9).all()
        lacking = (
            fit.stat,
            fit.pvalue,
            fit.confint(),
            fit.test(np.eye(p + 1)[1]).pvalue,
            fit.interval(),
            fit.region().center,
        )
        assert all(np.isnan(values).all() for values in lacking)
        assert "exact" in fit.summary() and "exact" in fit.contrast(np.ones(p + 1)).summary()
    assert np.isnan(
        [fits[0].f_test.pvalue, *js.anova(fits[0]).pvalue, *fits[0].confint(method="profile").ravel()]
    ).all()


def test_an_exact_member_leaves_the_others_their_tests():
    d = trial()
    X, Y = d[["x", "z"]].to_numpy(), np.stack([1 + 2 * d.x, d.y, 0 * d.y])
    for pvalues in (js.lm(X, Y).pvalue, jax.jit(lambda Y: js.lm(X, Y).pvalue)(Y)):
        assert np.isnan(pvalues).all(1).tolist() == [True, False, True]
        assert_allclose(pvalues[1], js.lm(X, Y[1]).pvalue, rtol=1e-7)


def inflated(eta, y, zero):
    count = jax.scipy.stats.poisson.logpmf(y, jnp.exp(eta)) + jax.nn.log_sigmoid(-zero)
    return jnp.where(y == 0, jnp.logaddexp(count, jax.nn.log_sigmoid(zero)), count)


@pytest.mark.parametrize("cov", ["observed", "HC0"])
def test_the_limits_of_a_mean_allow_for_the_extras(cov):
    rng = np.random.default_rng(0)
    family = js.Family(inflated, extra={"zero": 0.0}, mean=lambda eta, zero: jnp.exp(eta) * jax.nn.sigmoid(-zero))
    x = np.arange(3000) % 2.0
    y = rng.poisson(np.exp(2 + 0.7 * x)) * (rng.random(3000) > 0.4)
    general = js.mle(lambda p, row: inflated(p[0] + p[1] * row[0], row[1], p[2]), np.ones(3), (x, y), cov=cov)
    expected = general.delta(lambda p: p[0] + p[1] * jnp.arange(2) + jax.nn.log_sigmoid(-p[2])).confint()
    assert_allclose(js.glm(x, y, family=family, cov=cov).interval(np.arange(2.0)), np.exp(expected), rtol=5e-4)


def test_extras_that_do_not_move_the_mean_leave_the_predictors_limits():
    d = trial()

    def normal(eta, y, log_scale):
        return jax.scipy.stats.norm.logpdf(y, eta, jnp.exp(log_scale))

    family = js.Family(normal, extra={"log_scale": 0.0}, mean=lambda eta, log_scale: jnp.exp(eta))
    fit = js.glm("y ~ x", d, family=family)
    assert_allclose(fit.interval({"x": [2.0]}), np.exp(fit.contrast([1, 2]).confint()))
