"""Bootstraps and screens claim no more certainty than the data hold, and keep their meaning afterwards."""

import pickle
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import close, quietly, with_ones

import jaxstat as js

METHODS = ("percentile", "widened", "basic", "bca", "studentized")


def two_arms(cured):
    return js.glm(
        "y ~ arm", dict(arm=np.repeat([0, 1], 15), y=np.arange(30) % 15 < np.repeat(cured, 15)), family="binomial"
    )


def test_infinite_draws_are_ranked_in_every_kind_of_limit():
    with pytest.warns(js.FitWarning, match="rank as extreme") as caught:
        boot = js.bootstrap(two_arms([7, 13]), 400, seed=1)
    assert caught[0].filename == __file__
    draws = boot.draws[:, 1]
    assert 0.08 < np.isposinf(draws).mean() < 0.2
    close(boot.confint()[1], [np.quantile(np.nan_to_num(draws), 0.025), np.inf])
    close(boot.confint(0.5)[1], np.quantile(np.nan_to_num(draws), [0.25, 0.75]))
    for method in METHODS:
        assert np.isinf(boot.confint(0.99, method)[1]).sum() == 1
    assert boot.se[1] == boot.bias[1] == np.inf and np.isfinite(boot.se[0])


def test_a_draw_of_undetermined_sign_counts_against_both_limits():
    with quietly():
        boot = js.bootstrap(two_arms([13, 13]), 400, seed=1)
        # Where both arms are all cured, their difference is not determined.
        draws = boot.draws[:, 1]
        assert np.isnan(draws).any()
        lower, upper = boot.confint(0.5)[1]
    close(lower, np.quantile(np.nan_to_num(draws, nan=-1e9), 0.25), atol=1e-6)
    close(upper, np.quantile(np.nan_to_num(draws, nan=1e9), 0.75), atol=1e-6)


@pytest.mark.parametrize("kind", ["pairs", "bayesian", "residual"])
def test_small_strata_have_the_designs_variance(kind):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"s": rng.permutation(np.repeat(np.arange(9), [2, 2, 2, 2, 3, 3, 4, 5, 7]))})
    d["y"], d["n"] = d.s + rng.normal(size=30), rng.integers(1, 3, 30)
    for freq in (None, "n"):
        rows = d if freq is None else d.loc[d.index.repeat(d.n)]
        within = rows.groupby("s").y
        boot = js.bootstrap(js.lm("y ~ 1", d, freq=freq), 4096, seed=1, kind=kind, strata="s")
        close(boot.se[0], np.sqrt((within.size() * within.var()).sum()) / len(rows), 0.04)
        close(boot.bias / boot.se, 0, atol=0.06)
        if kind != "residual":
            close(np.bincount(d.s, boot.freq(7)), within.size())
            close(boot.draws[7, 0], np.average(d.y, weights=boot.freq(7)))


def test_residuals_of_strata_that_the_model_fits_are_stretched_once():
    rng = np.random.default_rng(0)
    fit = js.lm("y ~ C(s) + x", dict(s=np.arange(90) // 3, x=np.tile([-1.0, 0, 1], 30), y=rng.normal(size=90)))
    close(js.bootstrap(fit, 4000, seed=1, kind="residual", strata="s").se[-1], fit.se[-1], 0.04)


def test_a_variance_that_the_design_cannot_show_gives_no_limits():
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"arm": np.arange(40) // 20, "x": rng.normal(size=40), "y": rng.normal(size=40)})
    d["lone"], d["line"], d["level"] = np.arange(40) == 0, 0.1 + 0.3 * d.x, d.y - d.y.groupby(d.arm).transform("mean")
    with quietly():
        plain, exact = js.lm("y ~ arm", d), js.lm("line ~ x + arm", d)
    cases = [(plain, dict(strata="lone", kind=kind), "only one unit") for kind in ("pairs", "bayesian", "residual")]
    cases += [(exact, dict(kind=kind), "exact") for kind in ("pairs", "wild", "residual")]
    cases += [(fit, dict(cluster="arm", kind="wild"), "rounding") for fit in (plain, js.lm("level ~ arm", d))]
    cases += [(plain, dict(cluster="arm", kind="wild", statistic=lambda f: f.coef[1]), "rounding")]
    cases += [(js.pca(d[["x", "y"]]), dict(strata=d.lone), "only one unit")]
    for fit, options, reason in cases:
        with pytest.warns(js.FitWarning, match=reason):
            boot = js.bootstrap(fit, 64, seed=0, **options)
        assert np.isnan(boot.confint()).all() and np.isnan(boot.confint(method="basic")).all() and reason in str(boot)
    with pytest.warns(js.FitWarning):
        assert np.isnan(js.bootstrap(plain, 64, seed=0, cluster="arm").confint()).all()


@pytest.mark.parametrize("model", [js.lm, js.quantreg])
def test_ties_survive_rounding(model):
    y = np.random.default_rng(3).poisson(3, 41).astype(float)
    whole, scaled = (js.bootstrap(model("y ~ 1", dict(y=values)), 500, seed=0) for values in (y, 0.1 * y + 0.7))
    close(scaled.confint(0.8, "bca"), 0.1 * whole.confint(0.8, "bca") + 0.7)
    summary = np.mean if model is js.lm else np.median
    draws = np.array([summary(np.repeat(y, whole.freq(i))) for i in range(500)])
    effects = np.array([-summary(np.delete(y, i)) for i in range(41)])
    effects -= effects.mean()
    acceleration = (effects**3).sum() / 6 / (effects**2).sum() ** 1.5 if np.ptp(effects) else 0
    bias = special.ndtri(stats.percentileofscore(draws, summary(y), "mean") / 100)
    z = bias + special.ndtri([0.1, 0.9])
    close(whole.confint(0.8, "bca")[0], np.quantile(draws, special.ndtr(bias + z / (1 - acceleration * z))))


def of_rows(f):
    residual = f.residuals()
    values = [np.nanmedian(abs(residual)), np.nanquantile(f.fitted, 0.9), np.nanmax(f.leverage), f.nobs]
    return [*values, np.nanmean(f.residuals("studentized") ** 2), np.nanstd(f.predict()), np.isfinite(residual).sum()]


@pytest.mark.parametrize("options", [{}, dict(freq="n"), dict(cluster="g"), dict(cluster="g", freq="n")])
def test_a_statistic_sees_the_rows_that_were_drawn(options):
    rng = np.random.default_rng(0)
    d = pd.DataFrame(
        dict(x=rng.normal(size=40), y=rng.normal(size=40), g=rng.integers(9, size=40), n=np.arange(40) % 4)
    )
    d.loc[[1, 6], "y"] = np.nan
    fit = js.lm("y ~ x", d, **options)
    boot = js.bootstrap(fit, 6, seed=0, statistic=of_rows)
    close(boot.estimate, of_rows(js.lm("y ~ x", d.loc[d.index.repeat(d.n)] if "freq" in options else d)))
    for i in range(6):
        close(boot.draws[i], of_rows(js.lm("y ~ x", d.loc[d.index.repeat(boot.freq(i))])))
    if not options:
        traced = js.bootstrap(fit, 6, seed=0, statistic=jax.jit(lambda f: jnp.nanmedian(abs(f.residuals()))))
        close(traced.draws, boot.draws[:, 0])


def test_a_statistic_of_rows_under_bayesian_weights_and_of_components():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 150))
    boot = js.bootstrap(js.lm(x, y), 200, seed=0, kind="bayesian", statistic=lambda f: np.mean(abs(f.residuals())))
    lines = js.bootstrap(js.lm(x, y), 200, seed=0, kind="bayesian").draws
    weighted = [np.average(abs(y - a - b * x), weights=boot.freq(i)) for i, (a, b) in enumerate(lines)]
    assert np.std(boot.draws - weighted) < 0.25 * boot.se
    close(boot.se, np.std(weighted), 0.08)
    boot = js.bootstrap(js.pca(np.c_[x, x + y]), 5, seed=0, statistic=lambda p: p.scores.var(0, ddof=1) / p.variances)
    close(boot.draws, 1)
    with pytest.raises(js.DataError, match="freq must be whole"):
        js.bootstrap(js.lm(x, y, freq=np.full(150, 1.5)), 5, statistic=lambda f: f.fitted.max())


@pytest.mark.parametrize("kind", ["pairs", "wild"])
def test_a_statistic_of_the_rows_is_never_traced_with_them(kind):
    kinds, (x, y) = set(), np.random.default_rng(0).normal(size=(2, 30))
    js.bootstrap(js.lm(x, y), 20, seed=0, kind=kind, statistic=lambda f: kinds.add(type(f.fitted)) or f.fitted.max())
    assert kinds == {np.ndarray}


def test_a_statistic_of_coefficients_writes_out_no_rows_and_is_vectorised():
    calls = []
    fit = js.lm("y ~ 1", dict(y=[1.0, 2, 4]), freq=np.full(3, 10**11))
    boot = js.bootstrap(fit, 64, seed=0, statistic=lambda f: calls.append(isinstance(f, js.LinearFit)) or f.coef[0])
    close(boot.se, fit.se[0], 0.3)
    assert len(calls) < 5 and all(calls)
    with pytest.raises(js.DataError, match="repeated rows"):
        js.bootstrap(fit, 64, seed=0, statistic=lambda f: f.fitted.max())


def test_only_a_failure_to_trace_falls_back():
    def statistic(f):
        if isinstance(f.coef, jax.Array):
            raise MemoryError
        return f.coef

    with pytest.raises(MemoryError):
        js.bootstrap(js.lm("y ~ 1", dict(y=[1.0, 2, 4])), 8, seed=0, statistic=statistic)


@pytest.mark.parametrize("sizes", [[12] * 5, [2, 2, 3, 3, 4, 6, 10, 30], [1] * 60])
def test_default_limits_cover_as_well_as_the_clustered_t(sizes):
    rng, count = np.random.default_rng(0), len(sizes)
    cluster = np.repeat(np.arange(count), sizes)
    kinds = ("wild", "pairs", "bayesian") if count < 60 else ("wild",)
    hits = []
    for seed in range(100):
        x = rng.lognormal(size=count)[cluster] + rng.random(60)
        y = x * rng.normal(size=count)[cluster] + rng.normal(size=60)
        plain, clustered = js.lm(x, y), js.lm(x, y, cluster=cluster)
        student = clustered.coef[1] + stats.t.ppf([0.025, 0.975], count - 1) * clustered.se[1]
        boots = [js.bootstrap(plain, 128, seed=seed, kind=k, cluster=cluster if count < 60 else None) for k in kinds]
        hits.append([lower < 0 < upper for lower, upper in [student, *(boot.confint()[1] for boot in boots)]])
    by_t, *by_bootstrap = np.mean(hits, 0)
    assert min(by_bootstrap) >= by_t and by_bootstrap[0] > max(by_t + 0.05, 0.8)
    close(boots[0].table()[["lower", "upper"]], boots[0].confint(method="widened"))


@pytest.mark.parametrize("cluster", [None, np.arange(24) // 6, np.arange(24) // 2])
def test_wild_errors_are_the_jackknifes(cluster):
    rng = np.random.default_rng(0)
    X, y, weights = rng.lognormal(size=(24, 2)), rng.normal(size=24), rng.uniform(1, 3, 24)
    fit, units = js.lm(X, y, weights=weights), np.arange(24) if cluster is None else cluster
    changes = np.array([js.lm(X, y, weights=weights * (units != unit)).coef - fit.coef for unit in np.unique(units)])
    expected = np.sqrt((len(changes) - 1) * (changes**2).mean(0))
    close(js.bootstrap(fit, 20_000, seed=0, kind="wild", cluster=cluster).se, expected, 0.02)


def test_work_that_is_put_off_does_not_see_later_changes():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(30, 2))
    for result, entries in [(js.lm(X[:, 0], X[:, 1]), lambda f: f.coef), (js.pca(X), lambda p: p.variances)]:

        def run(entries=entries, result=result):
            given = dict(seed=np.array([0, 1], np.uint32), cluster=np.arange(30) // 2, strata=np.arange(30) // 10)
            mix = np.array([1.0, 0])
            return js.bootstrap(result, 100, statistic=lambda f: entries(f) @ mix, **given), [mix, *given.values()]

        (kept, _), (changed, arrays) = run(), run()
        for array in arrays:
            array[:] = array[::-1].copy()
        for boot in (pickle.loads(pickle.dumps(changed)), changed):
            close(boot.confint(0.8, "bca"), kept.confint(0.8, "bca"))
            assert (boot.freq(3) == kept.freq(3)).all() and list(boot.seed) == [0, 1]

    settings = ModuleType("settings")
    settings.term = 0
    boot = js.bootstrap(js.lm(X[:, 0], X[:, 1]), 100, seed=0, statistic=lambda f: f.coef[settings.term])
    settings.term = 1
    with pytest.raises(js.DataError, match="no longer gives the estimate"):
        boot.confint(method="bca")


def test_oversized_requests_are_refused_at_once():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    repeated = js.lm(X, y, freq=np.full(20, 10**11))
    calls = [lambda r=r: js.bootstrap(r, 10**13) for r in (js.lm(X, y), js.pca(X), js.stepwise(X, y))]
    calls += [lambda kind=kind: js.bootstrap(repeated, 5, kind=kind) for kind in ("wild", "residual")]
    calls += [lambda: js.cross_validate(js.lm(X, y, freq=np.full(20, 4 * 10**7)), 7 * 10**8)]
    calls += [lambda: js.screen(js.lm(X, y), np.broadcast_to(X[:, :1], (20, 10**12)))]
    for call in calls:
        with pytest.raises(js.DataError, match="half the memory"):
            call()


def clustered_trial(treated):
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(8), 10)
    X = np.c_[rng.normal(size=80), cluster < treated]
    return js.lm(X, rng.normal(size=8)[cluster] + rng.normal(size=80), cluster=cluster), cluster


@pytest.mark.parametrize("kind", ["wild", "bayesian"])
def test_a_statistic_of_the_coefficients_has_limits_as_wide_as_the_clustered_ts(kind):
    fit = clustered_trial(3)[0]
    limits = js.bootstrap(
        fit, 200, seed=1, kind=kind, statistic=lambda f: np.r_[f.coef[2], np.exp(f.coef[1])]
    ).confint()
    least = np.r_[fit.confint()[2:], fit.delta(lambda b: jnp.exp(b[1])).confint()]
    assert (np.diff(limits) > np.diff(least) * (1 - 1e-5)).all()


def test_what_rests_on_a_lone_treated_cluster_has_no_limits():
    fit, cluster = clustered_trial(1)
    with pytest.warns(js.FitWarning, match="one cluster"):
        boot = js.bootstrap(fit, 100, seed=1, kind="wild", statistic=lambda f: np.r_[np.exp(f.coef), f.r2, f.se[1]])
    assert np.isnan(boot.confint()[:, 0]).tolist() == [False, False, True, False, False]
    with pytest.warns(js.FitWarning, match="one cluster"):
        boot = js.bootstrap(fit, 100, seed=1, kind="bayesian", strata=cluster // 4)
    assert np.isnan(boot.confint()[:, 0]).tolist() == [False, False, True]


@pytest.mark.parametrize("kind", ["pairs", "bayesian", "wild"])
@pytest.mark.parametrize("statistic", [None, lambda f: 2 * f.coef])
def test_the_only_row_of_a_level_has_no_limits(kind, statistic):
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    with pytest.warns(js.FitWarning, match="only row of a level"):
        boot = js.bootstrap(js.lm(np.c_[x, np.arange(40) == 3], y), 64, seed=1, kind=kind, statistic=statistic)
    assert np.isnan(boot.confint()[:, 0]).tolist() == [False, False, True]


def test_a_statistic_that_hardly_rests_on_a_lone_row_keeps_its_limits():
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    X = np.c_[x, np.arange(40) == 3]
    boot = js.bootstrap(js.lm(X, y), 64, seed=1, kind="bayesian", statistic=lambda f: f.predict(X).mean())
    assert np.isfinite(boot.confint()).all()


def test_a_ridge_fit_with_more_columns_than_rows_keeps_its_limits():
    X = np.random.default_rng(0).normal(size=(10, 13))
    assert np.isfinite(js.bootstrap(js.glm(X[:, 1:], X[:, 0], ridge=1.0), 40, seed=1).confint()).all()


def test_a_statistic_of_the_rows_is_not_widened_for_the_coefficients():
    fit = clustered_trial(3)[0]
    boot = js.bootstrap(fit, 100, seed=1, kind="wild", statistic=lambda f: np.median(np.asarray(f.residuals())))
    assert np.ptp(boot.confint()) < 2.2 * stats.t.ppf(0.975, 7) * np.sqrt(boot.se**2 + boot.bias**2)


def saddlepoint_pvalue(fit, X, y, column, size, is_poisson):
    """From the definition, one row at a time."""
    rows = ~np.isnan(column + y)
    eta, mean, X, y, column, size = (
        a[rows] for a in (fit.predict(scale="link"), fit.fitted, with_ones(X), y, column, size)
    )
    variance = mean if is_poisson else mean * (1 - mean)
    gain = stats.norm.pdf(eta) / variance if "probit" in str(fit) else np.ones(len(y))
    root = np.sqrt(size * variance) * gain
    factors = gain * (column - X @ np.linalg.lstsq(X * root[:, None], column * root)[0])
    score = abs(factors @ (y - size * mean))

    def tail(a):
        def tilted(t):
            return mean * np.exp(t * a) if is_poisson else special.expit(special.logit(mean) + t * a)

        def excess(t):
            return (size * a) @ (tilted(t) - mean) - score

        if excess(end := 300 / abs(a).max()) < 0:
            return 0
        t = optimize.brentq(excess, 0, end)
        value = size @ ((tilted(t) - mean if is_poisson else np.log1p(mean * np.expm1(t * a))) - t * a * mean)
        bend = (size * a**2) @ (tilted(t) * (1 if is_poisson else 1 - tilted(t)))
        w = np.sqrt(2 * (t * score - value))
        return min(special.ndtr(-w - np.log(t * np.sqrt(bend) / w) / w), np.exp(-w * w / 2))

    return tail(factors) + tail(-factors)


@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("binomial", "probit"), ("poisson", "log")])
def test_small_score_pvalues_are_the_saddlepoints(family, link):
    rng, n = np.random.default_rng(0), 600
    X, trials, freq = rng.normal(size=(n, 2)), rng.integers(1, 4, n), rng.integers(1, 3, n)
    y = rng.binomial(trials, special.expit(X[:, 0] / 2 - 3.5)).astype(float)
    G = rng.random((n, 120)) < np.geomspace(0.003, 0.2, 120) * np.where(y > 0, 3, 1)[:, None] * np.exp(X[:, 1:] / 3)
    y[5], holed = np.nan, np.where(rng.random(G.shape) < 0.1, np.nan, G + 1e5)
    options = dict(trials=trials) if family == "binomial" else {}
    fit = js.glm(X, y, family=family, link=link, freq=freq, **options)
    for candidates in (G, holed[:, ::10]):
        with quietly():
            found = js.screen(fit, candidates, test="score")
        far = found.stat > 4
        size = freq * options.get("trials", 1)
        assert far.sum() > 4
        for column, pvalue in zip(1.0 * candidates.T[far], found.pvalue[far], strict=True):
            own = js.glm(X, y + 0 * column, family=family, link=link, freq=freq, **options)
            expected = saddlepoint_pvalue(own, X, y * freq, column, size, not options)
            close(pvalue, expected, 0.04 if candidates is G else 0.4, 0)
        close(found.pvalue[~far], stats.chi2.sf(found.stat[~far], 1))


def test_score_pvalues_of_rare_columns_are_near_the_exact_ones():
    n, cases = 5000, 100
    fit = js.glm("y ~ 1", dict(y=np.arange(n) < cases), family="binomial")
    for carriers, hits in [(3, 2), (10, 3), (10, 6), (50, 8), (200, 20)]:
        column = (np.arange(n) >= cases - hits) & (np.arange(n) < cases - hits + carriers)
        exact = stats.binom(carriers, cases / n)
        assert exact.sf(hits) < js.screen(fit, column, test="score").pvalue[0] < 1.5 * exact.sf(hits - 1)


def rare_carriers():
    y, columns = np.arange(2000) < 40, np.zeros((2000, 6), np.int16)
    for column, (carriers, hits) in zip(columns.T, [(1, 1), (3, 2), (10, 2), (10, 4), (50, 12), (300, 0)], strict=True):
        column[40 - hits : 40 - hits + carriers] = 1
    return 1.0 * y, columns


def score_pvalues(y, columns):
    return js.screen(js.glm("y ~ 1", dict(y=y), family="binomial"), columns, test="score").pvalue


def test_score_pvalues_do_not_depend_on_the_coding():
    y, columns = rare_carriers()
    expected = score_pvalues(y, columns)
    close(score_pvalues(1 - y, columns), expected, 0.01, 0)
    for recoded in (2 - columns, columns + 30_000, columns * 1e-30, columns * 1e30, np.asfortranarray(columns, "f4")):
        before = recoded.copy()
        close(score_pvalues(y, recoded), expected, 0.01, 0)
        assert np.array_equal(recoded, before)


@pytest.mark.parametrize(("cases", "controls"), [(200, 100), (0, 4000), (5, 50)])
def test_a_score_pvalue_is_that_of_the_columns_own_rows(cases, controls):
    y, columns = rare_carriers()
    holed = np.r_[columns, np.full((cases + controls, 6), np.nan)]
    close(score_pvalues(np.r_[y, np.ones(cases), np.zeros(controls)], holed), score_pvalues(y, columns), 0.01, 0)


@pytest.mark.parametrize("n", [12, 25, 70, 600])
def test_a_score_at_the_end_of_its_range_has_the_chance_of_that_outcome(n):
    y = np.arange(n) % 3 == 0
    fit = js.glm("y ~ 1", dict(y=y), family="binomial")
    close(np.log(js.screen(fit, np.c_[y, ~y], test="score").pvalue), fit.loglik, atol=1)


@pytest.mark.parametrize("test", ["wald", "lrt", "score"])
def test_an_exact_fit_tests_no_candidate(test):
    X = np.random.default_rng(0).normal(size=(30, 5))
    with quietly():
        fit = js.lm(X[:, 0], 0.1 + 0.3 * X[:, 0])
    with pytest.warns(js.FitWarning, match="only rounding"):
        assert np.isnan(js.screen(fit, X[:, 1:], test=test).pvalue).all()
