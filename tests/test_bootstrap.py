import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import close, quietly, sample

import jaxstat as js


@pytest.mark.parametrize(("family", "link"), [("gaussian", "identity"), ("binomial", "logit"), ("gamma", "inverse")])
def test_a_pairs_replicate_is_the_fit_with_its_counts(family, link):
    X, y = sample(family, link)
    weights = np.r_[0, np.linspace(1, 2, len(y) - 1)]
    y[5] = np.nan
    options = dict(family=family, link=link, weights=weights, offset=X[:, 0] / 50)
    boot = js.bootstrap(js.glm(X, y, **options), 70, seed=4)
    assert boot.draws.shape == (70, 3) and (boot.status == 0).all()
    for i in (0, 64, -1):
        counts = boot.freq(i)
        assert counts.sum() == len(y) - 2 and counts[0] == counts[5] == 0
        close(boot.draws[i], js.glm(X, y, freq=counts, **options).coef)


def test_a_large_bootstrap_keeps_double_precision():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 15)) + 40
    y = rng.logistic(size=3000) < X[:, 0] - 40
    boot = js.bootstrap(js.glm(X, y, family="binomial"), 400, seed=0)
    for i in (0, 199, 399):
        close(boot.draws[i, 1:], js.glm(X, y, family="binomial", freq=boot.freq(i)).coef[1:], 0, 1e-9)


def test_repeated_rows_are_resampled_one_by_one():
    d = dict(x=[0, 0, 1, 1], y=[0, 1, 0, 1], n=[300, 200, 100, 400])
    fit = js.glm("y ~ x", d, family="binomial", freq="n")
    for kind in ("pairs", "parametric"):
        close(js.bootstrap(fit, 3000, seed=0, kind=kind).se, fit.se, 0.06)
    assert js.bootstrap(fit, 5, seed=0).freq(2).sum() == 1000


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
def test_parametric_errors_are_the_models(family):
    X, y = sample(family, "log", n=900)
    options = dict(trials=np.full(900, 3)) if family == "binomial" else dict(weights=np.tile([1, 4], 450))
    fit = js.glm(
        X, y * options.get("trials", 1), family=family, link="logit" if family == "binomial" else "log", **options
    )
    boot = js.bootstrap(fit, 1500, seed=2, kind="parametric")
    close(boot.se, fit.se, 0.07)
    close(boot.bias / fit.se, 0, atol=0.15)


def test_a_parametric_statistic_sees_every_repeated_row():
    rng = np.random.default_rng(0)
    fit = js.lm(rng.normal(size=30), rng.normal(size=30), freq=np.full(30, 5))
    boot = js.bootstrap(fit, 1000, seed=0, kind="parametric", statistic=lambda f: f.sigma**2)
    close(boot.draws.mean(), fit.sigma**2, 0.015)


def test_summaries():
    fit = js.lm(*sample("gaussian", "identity"))
    boot = js.bootstrap(fit, 300, seed=1)
    limits = np.quantile(boot.draws, [0.05, 0.95], axis=0).T
    close(boot.se, boot.draws.std(0, ddof=1))
    close(boot.bias, boot.draws.mean(0) - fit.coef)
    close(boot.confint(0.9), limits)
    close(boot.confint(0.9, "basic"), 2 * fit.coef[:, None] - limits[:, ::-1])
    assert boot.table().n_used.tolist() == [300] * 3 and "300 OK" in str(boot)


def test_draws_depend_on_the_seed_and_the_index_alone():
    fit = js.glm(*sample("poisson", "log"), family="poisson")
    boot = js.bootstrap(fit, 200)
    np.testing.assert_array_equal(js.bootstrap(fit, 200, seed=boot.seed).draws, boot.draws)
    close(js.bootstrap(fit, 37, seed=boot.seed).draws, boot.draws[:37])
    assert not np.allclose(js.bootstrap(fit, 200).draws, boot.draws)
    close(js.bootstrap(fit, 200, seed=jax.random.key(7)).draws, js.bootstrap(fit, 200, seed=7).draws)
    assert len({tuple(boot.freq(i)) for i in range(200)}) == 200
    assert (pickle.loads(pickle.dumps(boot)).freq(9) == boot.freq(9)).all()


@pytest.mark.parametrize(
    "statistic",
    [
        lambda f: f.coef[1] / f.se[1],
        lambda f: jnp.stack([f.r2, f.loglik]),
        lambda f: [float(np.exp(f.coef[1])), f.n_missing],
        lambda f: f.predict(dict(value=[900.0], capital=[50.0])),
        lambda f: f.table().pvalue["value"],
    ],
)
def test_a_statistic_may_be_any_function_of_a_fit(statistic):
    d = js.datasets.investment()
    d.loc[0, "value"] = np.nan
    formula = "invest ~ value + np.log(capital)"
    boot = js.bootstrap(js.lm(formula, d), 12, seed=0, statistic=statistic)
    close(boot.draws[7], statistic(js.lm(formula, d, freq=boot.freq(7))), atol=1e-40)
    assert boot.confint().shape == (*boot.draws.shape[1:], 2) and "statistic" in str(boot)


def test_separated_replicates_are_counted():
    x, y = np.arange(10.0), np.array([0, 0, 0, 1, 0, 1, 0, 1, 1, 1])
    with pytest.warns(js.FitWarning, match="SEPARATED") as caught:
        boot = js.bootstrap(js.glm(x, y, family="binomial"), 300, seed=0)
    for i in range(300):
        ones, zeros = (x[(boot.freq(i) > 0) & (y == value)] for value in (1, 0))
        overlap = len(ones) and len(zeros) and ones.min() < zeros.max() and zeros.min() < ones.max()
        assert (boot.status[i] == js.Status.OK) == bool(overlap) == np.isfinite(boot.draws[i]).all()
    good = boot.status == js.Status.OK
    assert len(caught) == 1 and f"{(~good).sum()} SEPARATED" in str(boot)
    assert (boot.n_used == good.sum()).all() and np.isinf(boot.se).all()


def test_a_resample_that_loses_a_level_keeps_only_what_it_identifies():
    rng = np.random.default_rng(0)
    d = dict(g=["a"] + ["b"] * 10 + ["c"] * 10, x=rng.normal(size=21), y=rng.normal(size=21))
    d["twice"] = 2 * d["x"]
    with quietly():
        fit = js.lm("y ~ g + x + twice", d)
        boot, again = (js.bootstrap(fit, 60, seed=0, statistic=s) for s in (None, lambda f: f.coef))
    lost = np.array([boot.freq(i)[0] == 0 for i in range(60)])
    assert lost.any() and np.isnan(boot.draws[lost, :3]).all() and np.isfinite(boot.draws[~lost, :4]).all()
    assert np.isfinite(boot.draws[:, 3]).all() and np.isnan(boot.se[4])
    close(again.draws, boot.draws)


def test_a_rare_dummy_that_separates_in_a_resample_is_never_finite():
    rng = np.random.default_rng(1)
    X, y = np.c_[rng.normal(size=(9000, 13)), np.arange(9000) < 30], rng.integers(0, 2, 9000)
    y[:30] = np.arange(30) == 0
    with quietly():
        boot = js.bootstrap(js.glm(X, y, family="binomial"), 130, seed=0)
    lost = np.array([boot.freq(i)[0] == 0 for i in range(130)])
    assert lost.any() and (boot.draws[lost, -1] == -np.inf).all() and np.isfinite(boot.draws[~lost]).all()


def test_each_kind_estimates_the_variance_that_theory_gives_it():
    rng = np.random.default_rng(0)
    firm = np.arange(600) // 5
    d = dict(firm=firm, x=rng.normal(size=120)[firm], w=rng.uniform(1, 4, 600), n=rng.integers(1, 3, 600))
    d["y"] = rng.normal(size=120)[firm] + d["x"] * rng.normal(size=600)
    plain, robust, clustered = (
        js.lm("y ~ x", d, weights="w", freq="n", **o) for o in ({}, dict(cov="HC0"), dict(cluster="firm"))
    )
    for kind in ("residual", "wild", "bayesian"):
        close(js.bootstrap(plain, 3000, seed=1, kind=kind).se, (plain if kind == "residual" else robust).se, 0.05)
    for kind in ("pairs", "wild", "bayesian"):
        close(js.bootstrap(clustered, 3000, seed=1, kind=kind).se, clustered.se, 0.08)
    close(js.bootstrap(plain, 9, seed=1, cluster="firm").draws, js.bootstrap(clustered, 9, seed=1).draws)
    with pytest.raises(js.DataError, match="clusters need"):
        js.bootstrap(clustered, kind="residual")


@pytest.mark.parametrize("kind", ["pairs", "bayesian"])
def test_strata_keep_their_size(kind):
    d = js.datasets.investment().assign(late=lambda d: d.year > 1940)
    for options in ({}, dict(cluster="year")):
        counts = js.bootstrap(js.lm("invest ~ value", d), 5, seed=0, kind=kind, strata="late", **options).freq(3)
        close(counts[d.late].sum(), d.late.sum())
        assert counts.std() > 0
    with pytest.raises(js.DataError, match="more than one of the strata"):
        js.bootstrap(js.lm("invest ~ value", d), cluster="firm", strata="late")


def test_a_cluster_drawn_twice_counts_as_two():
    d = js.datasets.investment()
    boot = js.bootstrap(js.lm("invest ~ value", d, cluster="firm"), 4, seed=0, statistic=lambda f: f.se)
    counts = js.bootstrap(js.lm("invest ~ value", d, cluster="firm"), 4, seed=0).freq(2)
    drawn = d.loc[d.index.repeat(counts)]
    close(
        boot.draws[2],
        js.lm("invest ~ value", drawn, cluster=drawn.firm + drawn.groupby(level=0).cumcount().astype(str)).se,
    )


@pytest.mark.parametrize("n", [40, 2500])
def test_bca_and_studentized_limits(n):
    y = np.random.default_rng(0).exponential(size=n) ** 2
    fit = js.lm("y ~ 1", dict(y=y))
    boot = js.bootstrap(fit, 400, seed=0)
    given = SimpleNamespace(bootstrap_distribution=boot.draws[:, 0].copy())
    theirs = stats.bootstrap(
        (y,), np.mean, n_resamples=0, confidence_level=0.9, bootstrap_result=given
    ).confidence_interval
    close(boot.confint(0.9, "bca")[0], theirs, 1e-7 if n == 40 else 2e-3)
    pivots = [(boot.draws[i, 0] - y.mean()) / stats.sem(np.repeat(y, boot.freq(i))) for i in range(400)]
    close(boot.confint(0.9, "studentized")[0], y.mean() - fit.se[0] * np.quantile(pivots, [0.95, 0.05]))


def test_bootstrap_limits_cover_at_their_level():
    rng = np.random.default_rng(0)
    hits = []
    for seed in range(150):
        boot = js.bootstrap(js.lm("y ~ 1", dict(y=rng.gamma(4, size=200))), 256, seed=seed)
        limits = np.concatenate([boot.confint(0.8, method) for method in ("percentile", "basic", "bca", "studentized")])
        hits.append((limits[:, 0] < 4) & (limits[:, 1] > 4))
    close(np.mean(hits, 0), 0.8, 0, 3 * np.sqrt(0.16 / 150))


def test_the_counts_of_many_rows_are_multinomial():
    n, reps = 600, 6000
    rng = np.random.default_rng(0)
    boot = js.bootstrap(js.lm(rng.normal(size=n), rng.normal(size=n)), reps, seed=5)
    counts = boot._static.counts.sampler(np.arange(reps))
    assert (counts.sum(1) == n).all() and (counts[4321] == boot.freq(4321)).all()
    expected = stats.binom.pmf(np.arange(8), n, 1 / n) * counts.size
    close((np.bincount(counts.ravel())[:8] - expected) / np.sqrt(expected), 0, atol=3.5)
    # Any half of the rows gets a binomial share, and no row is favoured.
    close(counts[:, : n // 2].sum(1).var(), n / 4, 0.06)
    assert stats.chisquare(counts.sum(0)).pvalue > 0.001


def test_least_squares_replicates_keep_their_digits():
    rng = np.random.default_rng(1)
    X = np.c_[rng.normal(size=700) + 1e6, np.arange(700) < 2]
    y = X[:, 0] + rng.normal(size=700)
    y[9] = 1e11
    with quietly():
        fit = js.lm(X, y, weights=1 + np.arange(700) % 3)
        boot = js.bootstrap(fit, 40, seed=2, statistic=lambda f: jnp.r_[f.coef[1], f.sigma])
        for i in range(40):
            member = js.lm(X, y, weights=1 + np.arange(700) % 3, freq=boot.freq(i))
            close(boot.draws[i], [member.coef[1], member.sigma], 1e-8)
            assert boot.status[i] == member.status
    assert len(set(boot.status)) == 2 and boot.draws[:, 1].min() < 2


def test_labels_with_another_index_are_refused():
    d = js.datasets.investment()
    with pytest.raises(js.DataError, match="different pandas indexes"):
        js.bootstrap(js.lm("invest ~ value", d), 5, cluster=d.firm.sample(frac=1, random_state=0))
