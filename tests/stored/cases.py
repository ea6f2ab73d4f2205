"""One small result of each type and variant. The stored files name these functions, so keep them as they are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxstat as js

ROWS = 30


def simulated():
    rng = np.random.default_rng(15)
    x, z, noise = rng.normal(size=(3, ROWS))
    frame = pd.DataFrame(dict(x=x, z=z, y=1 + x - z / 2 + noise, u=rng.normal(size=ROWS) + x))
    return frame.assign(
        count=rng.poisson(np.exp(0.5 + x / 2 + noise / 2)),
        event=np.where(x + 2 * rng.normal(size=ROWS) > 0, "yes", "no"),
        g=np.resize(["a", "b", "c"], ROWS),
        grade=pd.Categorical(np.resize(["low", "low", "high", "mid"], ROWS), ["low", "mid", "high"], ordered=True),
        firm=np.arange(ROWS) // 3,
        w=rng.uniform(0.5, 2, ROWS),
        f=rng.integers(1, 4, ROWS),
        gappy=np.where(np.arange(ROWS) % 11 == 4, np.nan, z),
        day=pd.Timestamp("2020-01-01", tz="Europe/Paris") + pd.to_timedelta(rng.integers(400, size=ROWS), "D"),
        month=np.resize(pd.to_datetime(["2021-01-01", "2021-02-01"]), ROWS),
    )


D = simulated()
X, Y, COUNT = D[["x", "z"]].to_numpy(), D.y.to_numpy(), D["count"].to_numpy(float)
TABLE, RESPONSES, CODES = D[["x", "z", "y"]], D[["y", "u"]].to_numpy().T, np.arange(ROWS) % 2
TABLES = np.stack([TABLE.to_numpy(), D[["x", "u", "y"]].to_numpy()])


def halved(values):
    return values / 2


def poisson(eta, y):
    return y * eta - jnp.exp(eta)


def rate(eta):
    return jnp.exp(eta)


def draw_count(key, eta):
    return jax.random.poisson(key, jnp.exp(eta))


def spread(eta, y, log_sd):
    return -log_sd - ((y - eta) / jnp.exp(log_sd)) ** 2 / 2


def centre(eta, log_sd):
    return eta


def normal(params, row):
    mean = params["line"][0] + params["line"][1] * row["x"]
    return -jnp.log(params["sd"]) - ((row["y"] - mean) / params["sd"]) ** 2 / 2


class Moments(NamedTuple):
    mean: float
    log_sd: float


def by_moments(params, y):
    return spread(params.mean, y, params.log_sd)


def ratio(fit):
    return fit.coef[1] / fit.coef[0]


def near(row):
    return -(row**2).sum() / 2


def far(row):
    return -((row - 1) ** 2).sum() / 2


def draw_rows(key, n):
    return np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=(n, 2))


def generate(key, shift=0.0):
    return shift + jax.random.normal(key, (5,))


FUNCTIONS = {f.__name__: f for f in (halved, poisson, rate, draw_count, spread, centre, normal, by_moments, near, far)}


def line(**options):
    return js.lm("y ~ x + z", D, **options)


def logit(**options):
    return js.glm("event ~ x + z", D, family="binomial", **options)


def counts(**options):
    return js.glm("count ~ x", D, family="poisson", **options)


def likelihood(**options):
    init = {"line": np.zeros(2), "sd": 1.0}
    return js.mle(normal, init, D[["x", "y", "firm"]], constraints={"sd": "positive"}, **options)


def with_values():
    knots, power = [-0.5, 0.5], np.float64(2)  # noqa: F841
    return js.lm("y ~ bs(x, knots=knots, degree=1) + I(np.abs(z) ** power) + halved(u)", D)


def with_lambda():
    size = lambda values: np.abs(values) + 1  # noqa: E731, F841
    return js.lm("y ~ size(x)", D)


CASES = dict(
    lm=line,
    lm_arrays=lambda: js.lm(X, Y, weights=D.w.to_numpy(), intercept=False),
    lm_frame=lambda: js.lm(D[["x", "z"]], D.y, cov="HC3"),
    lm_factors=lambda: js.lm("y ~ x * g + grade + gappy", D, weights="w", freq="f"),
    lm_transforms=lambda: js.lm("y ~ scale(x) + poly(z, 2) + center(u) + C(g, contr.sum) + np.log(w) + day", D),
    lm_splines=lambda: js.lm("y ~ bs(x, df=4) + cr(z, df=3) + C(firm > 4) - 1", D),
    lm_values=with_values,
    lm_lambda=with_lambda,
    lm_clustered=lambda: line(cluster="firm"),
    lm_aliased=lambda: js.lm("y ~ x + I(2 * x) + z", D),
    lm_batch=lambda: js.lm(X, RESPONSES, cov="HC1"),
    lm_member=lambda: js.lm(X, RESPONSES)[1],
    lm_named_batch=lambda: js.lm("~ x + g", D, y=D[["y", "u"]]),
    lm_groups=lambda: js.lm("y ~ x + g", D, by="month", cov="HC1"),
    lm_group=lambda: js.lm("y ~ center(x)", D, by="g").group("b"),
    lm_single=lambda: line(dtype="float32"),
    lm_device=lambda: js.lm(jnp.asarray(X), jnp.asarray(Y)),
    lm_jit=lambda: jax.jit(lambda y: js.lm(X, y))(Y),
    lm_vmap=lambda: jax.vmap(lambda y: js.lm(X, y))(RESPONSES),
    logit=logit,
    logit_firth=lambda: logit(firth=True),
    logit_ridge=lambda: logit(ridge=0.5),
    logit_separated=lambda: js.glm("I(x > 0) ~ x + z", D, family="binomial"),
    probit_trials=lambda: js.glm("I(f - 1) ~ x", D, family="binomial", link="probit", trials=np.full(ROWS, 3)),
    poisson_offset=lambda: counts(offset="w", cov="HC0"),
    quasipoisson=lambda: js.glm("count ~ x + g", D, family="quasipoisson"),
    negative_binomial=lambda: js.glm("count ~ z", D, family="negative_binomial"),
    family_fit=lambda: js.glm("count ~ x", D, family=js.Family(poisson, mean=rate, variance=rate, sample=draw_count)),
    family_extra=lambda: js.glm("y ~ x", D, family=js.Family(spread, extra={"log_sd": 0}, mean=centre), cov="HC0"),
    family=lambda: js.Family(spread, extra={"log_sd": 0.0}, mean=centre),
    quantile=lambda: js.quantreg("y ~ x", D, quantile=0.4),
    quantiles=lambda: js.quantreg("y ~ x", D, quantile=[0.27, 0.72]),
    mlm=lambda: js.mlm("y + u ~ x + z", D),
    mlm_batch=lambda: js.mlm(X, np.stack([RESPONSES.T, RESPONSES.T**2])),
    mle=likelihood,
    mle_clustered=lambda: likelihood(cluster="firm"),
    mle_tuple=lambda: js.mle(by_moments, Moments(0.0, 0.0), Y, weights=D.w.to_numpy(), cov="HC0"),
    mle_lambda=lambda: js.mle(lambda mean, y: -jnp.square(y - mean) / 2, 0.0, Y),
    contrast=lambda: line(cov="HC1").contrast("x - z, x + 1"),
    contrast_batch=lambda: js.lm("y ~ x", D, by="g").contrast("x"),
    effects=lambda: logit().marginal_effects(),
    region=lambda: line().region(["x", "z"]),
    test=lambda: js.compare(js.lm("y ~ x", D), line()),
    manova=lambda: js.compare(js.mlm("y + u ~ 1", D), js.mlm("y + u ~ x + z", D)),
    wilks=lambda: js.compare(js.mlm("y + u ~ 1", D), js.mlm("y + u ~ x + z", D)).wilks,
    pairs=lambda: js.bootstrap(js.lm("y ~ x + gappy", D), 40, seed=1),
    pairs_strata=lambda: js.bootstrap(line(), 40, seed=2, strata="g"),
    pairs_clusters=lambda: js.bootstrap(line(cluster="firm"), 40, seed=3),
    pairs_freq=lambda: js.bootstrap(line(freq="f"), 40, seed=3, strata="g"),
    pairs_many=lambda: js.bootstrap(js.lm("income ~ age", js.datasets.election()), 40, seed=3),
    bayesian=lambda: js.bootstrap(line(), 40, seed=jax.random.key(4), kind="bayesian", strata="g"),
    wild=lambda: js.bootstrap(line(), 40, seed=5, kind="wild"),
    residual=lambda: js.bootstrap(line(), 40, seed=6, kind="residual"),
    parametric=lambda: js.bootstrap(counts(), 40, seed=7, kind="parametric"),
    statistic=lambda: js.bootstrap(line(), 40, seed=8, statistic=ratio),
    component_bootstrap=lambda: js.bootstrap(js.pca(TABLE), 20, seed=9),
    selection_bootstrap=lambda: js.bootstrap(js.stepwise("y ~ x + z + u", D), 20, seed=10),
    folds=lambda: js.cross_validate(line(), 3, seed=11),
    folds_groups=lambda: js.cross_validate(js.lm("y ~ x", D, by="g"), "loo"),
    stepwise=lambda: js.stepwise("y ~ x * g + z + u", D),
    stepwise_tests=lambda: js.stepwise(X, COUNT, family="poisson", criterion="test"),
    subsets=lambda: js.best_subsets("y ~ x + z + g", D, criterion="cp"),
    screen=lambda: js.screen(js.lm("y ~ x", D), D[["z", "u"]]),
    screen_score=lambda: js.screen(counts(), D[["z", "u"]].to_numpy(), test="score"),
    pca=lambda: js.pca(TABLE, standardize=True),
    pca_batch=lambda: js.pca(TABLES, n_components=2),
    pca_device=lambda: js.pca(jnp.asarray(TABLES[0])),
    pca_from_cov=lambda: js.pca_from_cov(TABLE.cov(), nobs=ROWS),
    lda=lambda: js.lda("g ~ x + I(z ** 2)", D),
    lda_arrays=lambda: js.lda(X, CODES, priors=[0.3, 0.7]),
    qda=lambda: js.qda(D[["x", "z"]], D.event, costs=[[0, 1], [3, 0]]),
    bayes_rule=lambda: js.bayes_rule({"far": far, "near": near}, priors=[0.4, 0.6]),
    classifier=lambda: js.classifier(logit()),
    misclassification=lambda: js.lda(X, CODES).misclassification([draw_rows] * 2, 12, size=50),
    kmeans=lambda: js.kmeans(TABLE, 3, seed=13),
    tree=lambda: js.hclust(TABLE.set_index(D.g + D.index.astype(str)), linkage="average"),
    predictor=lambda: js.linear_predictor(TABLE.mean(), TABLE.cov(), ["y"]),
    simulation=lambda: js.simulate(generate, jnp.mean, 16, truth=0, seed=14),
    simulation_grid=lambda: js.simulate(
        generate, {"mean": jnp.mean, "ends": lambda y: {"top": y.max()}}, 16, grid={"shift": [0.5, 2.0]}, seed=15
    ),
)
