from itertools import combinations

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
