import pickle
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import close, quietly

import jaxstat as js

POISSON = js.Family(lambda eta, y: y * eta - jnp.exp(eta))
MODELS = {
    "least squares": {},
    "weighted": dict(weights="w", freq="f", offset="o"),
    "logit": dict(family="binomial"),
    "probit": dict(family="binomial", link="probit", trials="t", freq="f"),
    "poisson": dict(family="poisson", offset="o", weights="w"),
    "gamma": dict(family="gamma", link="log", weights="w"),
    "inverse": dict(family="gamma"),
    "negative binomial": dict(family="negative_binomial"),
    "custom": dict(family=POISSON),
}
SCOPES = [
    ["a", "b", "c", "g", "h", "a:g", "a:b"],
    ["a", "twin", "b", "total", "near", "g"],
    ["rare", "a", "g", "h", "g:h", "c"],
    ["b", "a:g", "a:h", "c:h"],
]


def problem(seed, model, n=70):
    """With aliased, nearly aliased and separating columns, empty cells, a large mean and missing values."""
    rng, options = np.random.default_rng(seed), MODELS[model]
    d = pd.DataFrame(rng.normal(size=(n, 3)) + rng.normal(size=(n, 1)) / 2, columns=list("abc"))
    d = d.assign(g=rng.choice(list("pqr"), n), h=rng.choice(list("uv"), n), o=rng.normal(size=n) / 5)
    d.loc[d.g == "r", "h"] = "u"
    d = d.assign(w=rng.uniform(0.5, 2, n), f=rng.integers(3, size=n), t=rng.integers(1, 5, n), rare=np.arange(n) < 3)
    d = d.assign(twin=3 * d.a, total=d.a + d.b, near=d.b + 1e-5 * rng.normal(size=n), rare=1.0 * d.rare)
    eta = np.c_[d.a, d.b, d.c, d.g == "q", d.a * (d.g == "p"), d.h == "v"] @ rng.normal(0, 0.3, 6)
    family = options.get("family")
    if family == "binomial":
        y = rng.binomial(d.t if "trials" in options else 1, stats.norm.cdf(eta)) * (1 - d.rare)
    elif family == "gamma":
        y = rng.gamma(20, np.exp(eta / 3) / 20)
    elif family is None:
        y = eta + rng.normal(size=n)
    else:
        y = rng.poisson(np.exp(eta + 0.5) * rng.gamma(4, 1 / 4, n)) * (1 - d.rare)
    d = d.assign(y=y, c=d.c + 1000)
    d.loc[5, "b"] = d.loc[9, "c"] = np.nan
    return d, options


def fitter(scope, d, options, prefix="1"):
    used = {name for term in scope for name in term.split(":")}
    complete, fit, cache = d.dropna(subset=list(used)), js.glm if "family" in options else js.lm, {}

    def fit_terms(terms):
        key = " + ".join([prefix, *(term for term in scope if term in terms)])
        if key not in cache:
            cache[key] = fit(f"y ~ {key}", complete, **options)
        return cache[key]

    return fit_terms


def is_closed(terms, scope):
    return all(low in terms for high in terms for low in scope if set(low.split(":")) < set(high.split(":")))


def in_order(scope):
    return sorted(scope, key=lambda term: term.count(":"))


@pytest.mark.parametrize("model", MODELS)
def test_branch_and_bound_equals_brute_force(model):
    for seed, scope in enumerate(map(in_order, SCOPES[:3] if model == "inverse" else SCOPES)):
        d, options = problem(seed, model)
        fit = fitter(scope, d, options)
        subsets = [s for k in range(len(scope) + 1) for s in combinations(scope, k) if is_closed(s, scope)]
        with quietly():
            scores = {"aic": lambda f: f.aic, "bic": lambda f: f.bic}
            if "family" not in options:
                variance = fit(scope).sigma ** 2
                scores["cp"] = lambda f, variance=variance: f.rss / variance - f.nobs + 2 * f.rank
                scores["adj_r2"] = lambda f: -f.adj_r2
            for name, score in scores.items():
                result = js.best_subsets("y ~ " + " + ".join(scope), d, criterion=name, **options)
                values = np.array([score(fit(terms)) for terms in subsets])
                assert tuple(result.selected) == subsets[np.argmax(values < values.min() + 1e-8)]
                close(result.fit.aic, fit(result.selected).aic)
                table = result.table()
                assert list(table.index) == list(range(len(scope) + 1))
                for size, row in table.iterrows():
                    own = np.where([len(terms) == size for terms in subsets], values, np.inf)
                    assert row.terms == subsets[np.argmax(own < own.min() + 1e-8)]
                    close(abs(row[name]), abs(own.min()), 1e-7, 1e-7)


def plain_stepwise(fit, scope, criterion, direction, current, keep):
    def move(term):
        return current ^ {term}

    def pvalue(small, big):
        df = big.rank - small.rank
        if isinstance(big, js.LinearFit):
            return stats.f.sf((small.rss - big.rss) / df / big.sigma**2, df, big.df_resid)
        if big.family in ("gamma", "quasipoisson"):
            return stats.f.sf((small.deviance - big.deviance) / df / big.dispersion, df, big.df_resid)
        return stats.chi2.sf(2 * (big.loglik - small.loglik), df)

    def first_best(terms, score):
        values = np.array([score(term) for term in terms] + [np.inf])
        return [*terms, None][np.argmax(values <= values.min() + 1e-8)], values.min()

    while True:
        now, allowed = fit(current), [t for t in scope if is_closed(move(t), scope) and t not in keep]
        drops = [t for t in allowed if t in current and direction != "forward"]
        adds = [t for t in allowed if t not in current and direction != "backward" and fit(move(t)).rank > now.rank]
        if redundant := [t for t in drops if fit(move(t)).rank == now.rank]:
            term = redundant[-1]
        elif criterion == "test":
            term, value = first_best(drops, lambda t, now=now: -np.log(pvalue(fit(move(t)), now)))
            if -value <= np.log(0.3):
                term, value = first_best(adds, lambda t, now=now: np.log(pvalue(now, fit(move(t)))))
                term = term if value < np.log(0.25) else None
        else:
            term, value = first_best(
                [t for t in scope if t in adds + drops], lambda t: getattr(fit(move(t)), criterion)
            )
            term = term if value < getattr(now, criterion) - 1e-7 else None
        if term is None:
            return [term for term in scope if term in current]
        current = move(term)


@pytest.mark.parametrize("model", MODELS)
def test_stepwise_equals_a_loop_of_single_fits(model):
    ways = [("both", "empty"), ("both", "full"), ("forward", "empty"), ("backward", "full")]
    for seed, scope in enumerate(map(in_order, SCOPES[:3] if model == "inverse" else SCOPES)):
        d, options = problem(seed + 10, model)
        fit, keep = fitter(scope, d, options), scope[2:3] * (seed % 2)
        for i, (direction, start) in enumerate(ways):
            criterion = ("aic", "test", "bic")[(seed + i) % 3]
            levels = dict(alpha_in=0.25, alpha_out=0.3) if criterion == "test" else {}
            rule = dict(criterion=criterion, direction=direction, start=start, keep=keep, **levels)
            with quietly():
                result = js.stepwise("y ~ " + " + ".join(scope), d, **rule, **options)
                first = set(scope if start == "full" else keep)
                assert result.selected == plain_stepwise(fit, scope, criterion, direction, first, keep)
                for row in result.path.query("step == 1").itertuples() if criterion != "test" else ():
                    close(getattr(row, criterion), getattr(fit(first ^ {row.term}), criterion))
            assert result.fit.nobs == fit([]).nobs


@pytest.mark.parametrize("seed", range(12))
def test_the_bounds_on_many_terms_lose_no_model(seed):
    rng, n = np.random.default_rng(seed), (16, 60, 400)[seed % 3]
    X = rng.normal(size=(n, 9)) + rng.normal(size=(n, 2)) @ rng.normal(size=(2, 9)) * (0, 0.6, 30, 3e3)[seed % 4]
    d = pd.DataFrame(X).add_prefix("x").assign(g=np.arange(n) % 4, h=rng.permutation(n) % 3)
    d["y"] = X @ rng.choice([0, 0.4], 9) + d.g / 4 + rng.normal(size=n) * (1e-4 if seed == 8 else 1)
    blocks = [*(X[:, [j]] for j in range(9)), np.eye(4)[d.g][:, 1:], np.eye(3)[d.h][:, 1:]]
    best = np.full(12, np.inf)
    for size in range(12):
        for chosen in combinations(blocks, size):
            Z = np.hstack([np.ones((n, 1)), *chosen])
            residual = d.y.to_numpy() - Z @ np.linalg.lstsq(Z, d.y.to_numpy())[0]
            best[size] = min(best[size], n * np.log(2 * np.pi * np.e * residual @ residual / n) + 2 * Z.shape[1] + 2)
    formula = "y ~ " + " + ".join(d.columns[:9]) + " + C(g) + C(h)"
    result = js.best_subsets(formula, d)
    close(result.fit.aic, best.min())
    close(result.table().aic, best)
    for most in (2, 5):
        close(js.best_subsets(formula, d, max_size=most).table().aic, best[: most + 1])


def test_large_searches_are_compiled_once_and_agree_with_single_fits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 12)) + rng.normal(size=(9000, 1))
    y = rng.logistic(size=9000) < X @ np.r_[1.5, -0.8, 0.06, 0.04, np.zeros(8)]
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **about: compilations.append(about.get("fun_name")) if "backend_compile" in event else None
    )
    result = js.stepwise(X, y, family="binomial")
    assert sum("fit_masked" in name or "_on_each" in name for name in compilations) == 1
    chosen = {int(name[1:]) for name in result.selected}
    for row in result.path.query("step == step.max()").itertuples():
        columns = pd.DataFrame(X[:, sorted(chosen ^ {int(row.term[1:])})])
        close(row.aic, js.glm(columns, y, family="binomial").aic, 0, 1e-6)
    best = js.best_subsets(X, y, family="binomial")
    assert best.fit.aic <= result.fit.aic + 1e-7 and abs(best.table().aic.min() - best.fit.aic) < 1e-7


def test_wide_data_and_exact_fits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 200))
    y = 3 * X[:, 150] - 2 * X[:, 7]
    assert js.stepwise(X, y).selected == js.best_subsets(X, y, max_size=2).selected == ["x7", "x150"]
    assert js.best_subsets(X[:, :20], X[:, 3] + 1e6).selected == ["x3"]
    assert js.stepwise(X[:, :20], X[:, 3], criterion="test", direction="backward").selected == ["x3"]
    with pytest.raises(js.DataError, match="too large"):
        js.best_subsets(X, y)
    with pytest.raises(js.DataError, match="residual degrees"):
        js.stepwise(X, y, direction="backward")


def test_a_search_that_would_take_too_long_stops(monkeypatch):
    monkeypatch.setattr("jaxstat.selection.exhaustive.PROGRESS_DELAY", 0.05)
    rng = np.random.default_rng(0)
    with pytest.raises(js.DataError, match="too large"):
        js.best_subsets(rng.normal(size=(130, 120)), rng.normal(size=130))


def test_without_an_intercept_any_factor_can_stand_for_it():
    d, _ = problem(3, "least squares")
    fit = fitter(["g", "h", "a"], d, {}, "0")
    for row in js.best_subsets("y ~ 0 + g + h + a", d, keep="h").table().itertuples():
        close(row.aic, fit(row.terms).aic)


def test_terms_whose_p_values_underflow_are_ranked():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    result = js.stepwise(X, X @ [1, 3, 2] + rng.normal(size=20_000), criterion="test")
    assert list(result.table().term[1:]) == ["x1", "x2", "x0"]


def test_candidates_that_are_left_out_are_named():
    d, _ = problem(1, "poisson")
    with pytest.warns(js.FitWarning, match="aliased.*'twin'"):
        assert js.stepwise("a ~ twin + I(twin / 3) + g", d.assign(a=d.a + d.o), keep="I(twin/3)").fit.rank >= 2
    with pytest.warns(js.FitWarning, match="did not converge.*'spike'"):
        spike = d.assign(spike=np.exp(3.0 * d.y.clip(upper=5)) * (1 + d.o), y=d.y + 1)
        js.stepwise("y ~ spike", spike, family="poisson", max_iter=3)


def test_the_result_reads_predicts_and_is_stored():
    d, _ = problem(2, "least squares")
    d = d.rename(columns={"a": "a <i>"}).assign(y=d.y + d.a + (d.g == "q"))
    for search in (js.stepwise, js.best_subsets):
        result = search("y ~ `a <i>` + center(b) + c + g", d, cov="HC1")
        assert "take no account of the search" in str(result) and "<i>" not in result._repr_html_()
        assert {"a <i>", "g"} <= set(result.selected) and result.fit.n_missing == 2
        same = js.lm(result.fit._static.labels.formula, d.dropna(), cov="HC1")
        close(result.fit.se, same.se)
        close(result.fit.predict(d.dropna()), same.fitted)
        pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).table(), result.table())


@pytest.mark.parametrize(
    ("search", "options", "message"),
    [
        (js.stepwise, dict(criterion="test", alpha_in=0.2), "can cycle"),
        (js.stepwise, dict(alpha_in=0.01), "criterion='test'"),
        (js.stepwise, dict(direction="forward", start="full"), "nowhere to go"),
        (js.stepwise, dict(keep=["aa"]), "'aa', which is not a term"),
        (js.stepwise, dict(family="quasipoisson"), "only by"),
        (js.stepwise, dict(criterion="test", cluster="g"), "sandwich"),
        (js.stepwise, dict(link="log"), "give a family"),
        (js.stepwise, dict(family="binomial"), "between 0 and 1"),
        (js.best_subsets, dict(family="poisson", criterion="cp"), "least squares"),
        (js.best_subsets, dict(family="poisson", ridge=1), "ridge"),
        (js.best_subsets, dict(keep=["a:g"], max_size=2), "3 or more"),
    ],
)
def test_refusals(search, options, message):
    with pytest.raises(js.DataError, match=message):
        search("y ~ a * g", problem(0, "poisson")[0], **options)


@pytest.mark.parametrize(("model", "reps"), [("weighted", 40), ("logit", 1500), ("gamma", 9)])
def test_the_bootstrap_repeats_the_search(model, reps):
    d, options = problem(4, model)
    formula, options = "y ~ a + b + rare + g + a:g", dict(options, criterion="bic" if model == "gamma" else "aic")
    with quietly():
        result = js.stepwise(formula, d, **options)
        boot = js.bootstrap(result, reps, seed=1)
        for i in (*range(8), reps - 1):
            assert boot.selected(i) == js.stepwise(formula, d, **dict(options, freq=boot.freq(i))).selected
    close(boot.inclusion, boot.draws.mean(0))
    assert list(boot.table().query("selected").index) == result.selected and len(boot.models()) > 1
    assert "inclusion" in str(boot)


def test_large_counts_in_single_precision():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 40))
    y = rng.poisson(500 * np.exp(0.007 * X[:, 0]))
    for search in (js.stepwise, js.best_subsets):
        assert search(X[:, :3], y, family="poisson", dtype="float32", criterion="bic").selected == ["x0"]
    single, double = (js.glm(X[:, 0], y, family="poisson", dtype=dtype) for dtype in ("float32", "float64"))
    close(js.screen(single, X[:, 1:], test="lrt").stat, js.screen(double, X[:, 1:], test="lrt").stat, atol=0.01)


def test_a_model_that_cannot_be_fitted_neither_wins_nor_ends_the_search():
    rng = np.random.default_rng(0)
    d = pd.DataFrame(dict(g=list("pqrs") * 20, x=rng.random(80) + 1, z=rng.normal(size=80)))
    d["y"] = rng.gamma(5, 1 + 3 * (d.g == "q"))
    with quietly():
        assert js.best_subsets("y ~ 0 + g + x", d, family="gamma", criterion="bic").selected == ["g"]
        for criterion, start in (("bic", "empty"), ("bic", "full"), ("test", "empty")):
            assert js.stepwise("y ~ 0 + g + z", d, family="gamma", criterion=criterion, start=start).selected == ["g"]


def test_an_exact_gamma_fit_wins():
    X = np.random.default_rng(1).normal(size=(80, 4))
    for search in (js.stepwise, js.best_subsets):
        assert search(X, np.exp(X[:, 0]), family="gamma", link="log").selected == ["x0"]


@pytest.mark.parametrize("count", [90, 400])
def test_small_glms_among_very_many_columns(count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, count))
    y = rng.poisson(np.exp(X[:, 77] - X[:, 3] / 2))
    result = js.stepwise(X, y, family="poisson", criterion="test", alpha_in=1e-5)
    assert result.selected == ["x3", "x77"]
    last = result.path.query("step == 3 and action == 'add'")
    close(last.stat, js.screen(result.fit, np.delete(X, [3, 77], 1), test="lrt").stat, 1e-6, 1e-8)
