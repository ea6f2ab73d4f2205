"""Batches, traced calls, resampling and selection."""

from functools import partial

import glmax
import jax
import numpy as np

import jaxstat as js
from benchmarks import peers
from benchmarks.simulation import logit_generator
from benchmarks.sweep.cases import beside, case
from benchmarks.workloads import answer, compiled, glm

SHAPES = {"small": (230, 4), "tall": (41_000, 14), "wide": (2900, 170)}


def members(d):
    """As many as a looping peer fits in a second or two."""
    return 700 if d.n < 1000 else 48


@case(**SHAPES)
def batch_responses(d):
    Y = d.response("poisson", members(d))
    return beside(
        partial(glm, "poisson", d.X, Y),
        glmax=peers.glmax("poisson", d.X, Y),
        statsmodels=peers.statsmodels_loop("poisson", d.X, Y),
    )


@case(**SHAPES)
def batch_datasets(d):
    Y = d.response("binomial", members(d))
    X = d.X + d.rng.normal(0, 0.1, (len(Y), 1, d.p)) * d.X[::-1]
    return beside(
        partial(glm, "binomial", X, Y),
        glmax=peers.glmax("binomial", X, Y),
        statsmodels=peers.statsmodels_loop("binomial", X, Y),
    )


@case(**SHAPES)
def batch_lm(d):
    Y = d.response("gaussian", 10 * members(d))
    return beside(lambda: answer(js.lm(d.X, Y)), SciPy=peers.scipy_lstsq(d.X, Y), NumPy=peers.numpy_lstsq(d.X, Y))


@case(small=(2300, 3, 20), factor=(91_000, 3, 900))
def groups(d):
    y = d.response("poisson")
    return beside(partial(glm, "poisson", d.X, y, by=d.codes), statsmodels=peers.statsmodels_groups(d.X, y, d.codes))


@case(**SHAPES)
def batch_robust(d):
    Y = d.response("poisson", members(d))
    return beside(
        partial(glm, "poisson", d.X, Y, cov="HC0"), statsmodels=peers.statsmodels_loop("poisson", d.X, Y, "HC0")
    )


@case(small=(2300, 3, 20), factor=(91_000, 3, 900))
def groups_robust(d):
    y = d.response("poisson")
    return beside(
        partial(glm, "poisson", d.X, y, by=d.codes, cov="HC0"),
        statsmodels=peers.statsmodels_groups(d.X, y, d.codes, "HC0"),
    )


@case(**SHAPES)
def batch_table(d):
    Y = d.response("poisson", members(d))

    def ours():
        fit = js.glm(d.X, Y, family="poisson")
        return fit.aic is not None and fit.table().coef.to_numpy()

    peer = peers.statsmodels_loop("poisson", d.X, Y)
    return beside(ours, statsmodels=lambda: peer()[0])


@case("small", tall=(41_000, 14))
def batch_quantreg(d):
    y, method = d.response("gaussian"), "br" if d.n < 1000 else "fn"
    count = 199 if d.n < 1000 else 9
    code = f"sapply(1:{count} / {count + 1} + 1e-6, function(q) rq.fit(cbind(1, X), y, q, '{method}')$coefficients)"
    quantiles = np.arange(1, count + 1) / (count + 1) + 1e-6
    return beside(lambda: js.quantreg(d.X, y, quantile=quantiles).coef, R=peers.in_r(code, d.X, y, ("quantreg",)))


@case("small", "tall", "wide")
def jit_glm(d):
    y = d.response("binomial")
    ours = compiled(partial(glm, "binomial"), d.X, y)
    return beside(ours, glmax=peers.glmax("binomial", d.X, y), sklearn=peers.sklearn("binomial", d.X, y))


@case("small", "tall", "wide")
def jit_lm(d):
    y = d.response("gaussian")
    peer = compiled(lambda Z, y: jax.numpy.linalg.lstsq(Z, y)[0], d.Z, y)
    return beside(
        compiled(lambda X, y: answer(js.lm(X, y)), d.X, y), JAX=peer, sklearn=peers.sklearn("gaussian", d.X, y)
    )


@case(**SHAPES)
def vmap_glm(d):
    Y = d.response("poisson", members(d))
    return beside(compiled(jax.vmap(partial(glm, "poisson"), (None, 0)), d.X, Y), glmax=peers.glmax("poisson", d.X, Y))


@case(**SHAPES)
def grad_glm(d):
    y = d.response("poisson")
    ours = jax.grad(lambda y, X: js.glm(X, y, family="poisson").coef[1])
    other = jax.grad(lambda y, Z: glmax.fit(glmax.Poisson(), Z, y).params.beta[1])
    return beside(compiled(ours, y, d.X), glmax=compiled(other, y, d.Z))


def _spread(draws):
    return np.std(draws, 0).mean()


@case(**SHAPES)
def bootstrap(d):
    y, reps = d.response("binomial"), 2 * members(d)
    peer = peers.statsmodels_bootstrap(d.X, y, reps)
    return beside(
        lambda: js.bootstrap(js.glm(d.X, y, family="binomial"), reps, seed=0).se.mean(),
        0.1,
        statsmodels=lambda: _spread(peer()[0]),
    )


@case(**SHAPES)
def lm_bootstrap(d):
    y, reps = d.response("gaussian"), 4 * members(d)
    peer = peers.numpy_bootstrap(d.X, y, reps)
    return beside(lambda: js.bootstrap(js.lm(d.X, y), reps, seed=0).se.mean(), 0.1, NumPy=lambda: _spread(peer()[0]))


@case(**SHAPES)
def wild_bootstrap(d):
    y, reps = d.response("gaussian"), 10 * members(d)

    def peer():
        solver = np.linalg.pinv(d.Z)
        signs = 2.0 * np.random.default_rng(0).integers(2, size=(reps, d.n), dtype=np.int8) - 1
        return _spread(signs @ (solver * (y - d.Z @ (solver @ y))).T)

    return beside(lambda: js.bootstrap(js.lm(d.X, y), reps, seed=0, kind="wild").se.mean(), 0.1, NumPy=peer)


@case(**SHAPES)
def residual_bootstrap(d):
    y, reps = d.response("gaussian"), 10 * members(d)

    def peer():
        solver = np.linalg.pinv(d.Z)
        return _spread(np.random.default_rng(0).choice(y - d.Z @ (solver @ y), (reps, d.n)) @ solver.T)

    return beside(lambda: js.bootstrap(js.lm(d.X, y), reps, seed=0, kind="residual").se.mean(), 0.1, NumPy=peer)


@case(**SHAPES)
def parametric_bootstrap(d):
    fit, reps = js.glm(d.X, d.response("poisson"), family="poisson"), 2 * members(d)
    peer = peers.statsmodels_loop("poisson", d.X, d.rng.poisson(fit.fitted, (reps, d.n)))
    return beside(
        lambda: js.bootstrap(fit, reps, seed=0, kind="parametric").se.mean(),
        0.1,
        statsmodels=lambda: _spread(peer()[0]),
    )


@case(small=(230, 4), tall=(9000, 14))
def simulate(d):
    generate, reps = logit_generator(d.n, d.p), 4 * members(d)
    peer = peers.statsmodels_simulation(d.n, np.r_[-0.3, np.linspace(-0.5, 0.5, d.p)], reps)
    return beside(
        lambda: _spread(js.simulate(generate, lambda data: js.glm(*data, family="binomial"), reps, seed=0).coef),
        0.1,
        statsmodels=lambda: _spread(peer()[0]),
    )


@case(**SHAPES)
def cross_validate(d):
    y, folds = d.response("binomial"), np.arange(d.n) % 7
    return beside(
        lambda: js.cross_validate(js.glm(d.X, y, family="binomial"), folds).loss,
        sklearn=peers.sklearn_folds("binomial", d.X, y, folds),
    )


@case(**SHAPES)
def lm_cross_validate(d):
    y, folds = d.response("gaussian"), np.arange(d.n) % 7
    return beside(
        lambda: js.cross_validate(js.lm(d.X, y), folds).loss, sklearn=peers.sklearn_folds("gaussian", d.X, y, folds)
    )


@case(**SHAPES)
def screen(d):
    y, G = d.response("binomial"), d.rng.integers(3, size=(d.n, 2 * members(d)), dtype=np.int8)
    return beside(
        lambda: answer(js.screen(js.glm(d.X, y, family="binomial"), G)), statsmodels=peers.statsmodels_screen(d.X, y, G)
    )


@case(**SHAPES)
def lm_screen(d):
    y, G = d.response("gaussian"), d.rng.normal(size=(d.n, 20 * members(d)))
    return beside(lambda: answer(js.screen(js.lm(d.X, y), G)), NumPy=peers.numpy_screen(d.X, y, G))


@case("small", tall=(41_000, 10), wide=(900, 45))
def stepwise(d):
    y, code = d.response("poisson"), "AIC(step(glm(y ~ 1, poisson, d), reformulate(names(d)[-ncol(d)]), trace = 0))"
    return beside(lambda: js.stepwise(d.X, y, family="poisson").fit.aic, 1e-7, R=peers.in_r(code, d.X, y))


@case("tall", small=(230, 12), wide=(900, 36))
def best_subsets(d):
    y, code = d.response("gaussian"), "summary(regsubsets(X, y, nvmax = ncol(X)))$rss"
    return beside(
        lambda: js.best_subsets(d.X, y).table().rss.to_numpy()[1:], 1e-7, R=peers.in_r(code, d.X, y, ("leaps",))
    )
