"""The workloads. To add one, write a function that returns a `Workload` and register it with its floor and goal."""

import compileall
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxstat as js
from benchmarks import peers
from benchmarks.harness import Call, Workload


class Entry(NamedTuple):
    build: Callable[[np.random.Generator, Callable[[int], int]], Workload]
    """Takes a generator and a function that scales a size."""
    floor: float | None
    goal: float | None


WORKLOADS: dict[str, Entry] = {}


def workload(floor: float | None = None, goal: float | None = None) -> Callable:
    return lambda build: WORKLOADS.setdefault(build.__name__, Entry(build, floor, goal))


def predictors(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Standard normal, with correlation 0.3."""
    X = rng.standard_normal(shape)
    X *= np.sqrt(0.7)
    X += np.sqrt(0.3) * rng.standard_normal((*shape[:-1], 1))
    return X


def logit_data(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    X = predictors(rng, *shape)
    eta = X @ (rng.standard_normal(shape[-1]) / np.sqrt(shape[-1])) - 0.3
    return X, (rng.logistic(size=eta.shape) < eta).astype(float)


def count_data(rng: np.random.Generator, members: int, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    X = predictors(rng, n, p)
    return X, rng.poisson(np.exp(rng.normal(1, 0.5, (members, 1)) + rng.normal(0, 0.15, (members, p)) @ X.T))


def answer(fit: js.Fit) -> tuple[Any, Any]:
    return fit.coef, fit.se


def glm(family: str | js.Family, X: Any, y: Any, **options: Any) -> tuple[Any, Any]:
    return answer(js.glm(X, y, family=family, **options))


def batch_peers(family: str, X: np.ndarray, Y: np.ndarray) -> dict[str, Callable[[], Call]]:
    return {"glmax": partial(peers.glmax, family, X, Y), "statsmodels": partial(peers.statsmodels_loop, family, X, Y)}


def same_spread(ours: np.ndarray, theirs: Any) -> None:
    np.testing.assert_allclose(theirs[0].std(0), ours.std(0), rtol=5 / np.sqrt(len(ours)))
    np.testing.assert_allclose((theirs[0].mean(0) - ours.mean(0)) / ours.std(0), 0, atol=7 / np.sqrt(len(ours)))


@workload(10, 30)
def bootstrap(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """logit, 5,000 x 20, 2,000 resamples"""
    (X, y), reps = logit_data(rng, size(5000), size(20)), size(2000)

    return Workload(
        lambda: js.bootstrap(js.glm(X, y, family="binomial"), reps, seed=1).draws,
        {
            "statsmodels": partial(peers.statsmodels_bootstrap, X, y, reps),
            "glmax": partial(peers.glmax_bootstrap, X, y, reps),
        },
        same_spread,
    )


@workload(8, 20)
def responses(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """5,000 Poisson responses on one 2,000 x 10 design"""
    X, Y = count_data(rng, size(5000), size(2000), size(10))
    return Workload(partial(glm, "poisson", X, Y), batch_peers("poisson", X, Y))


@workload(4, 8)
def datasets(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """20,000 logits of 200 x 5"""
    X, Y = logit_data(rng, size(20_000), size(200), size(5))
    return Workload(partial(glm, "binomial", X, Y), batch_peers("binomial", X, Y))


@workload(3, 8)
def large(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """one logit, 1,000,000 x 50"""
    X, y = logit_data(rng, size(1_000_000), size(50))
    return Workload(partial(glm, "binomial", X, y), {"scikit-learn": partial(peers.sklearn, "binomial", X, y)})


@workload(1.5, 5)
def small(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """one logit, 500 x 5, after 2,000 calls"""
    X, y = logit_data(rng, size(500), size(5))
    theirs = {"statsmodels": partial(peers.statsmodels, "binomial", X, y)}
    return Workload(partial(glm, "binomial", X, y), theirs, earlier_calls=2000)


@workload(0.8, 1.5)
def cold(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """new process: import, fit a formula, print"""
    # An installed package is byte-compiled, as the peer is. A checkout may not be.
    compileall.compile_dir(str(files("jaxstat")), quiet=1)
    setup = f"import pandas as pd; d = pd.read_csv({str(files('jaxstat.datasets') / 'election.csv')!r})"
    formula = repr("vote ~ self_lr + age + C(party)")

    def process(code: str, coef: str, se: str) -> tuple[float, ...]:
        script = f"{setup}; {code}; print(fit.summary()); print({coef}, {se})"
        output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
        return tuple(map(float, output.split()[-2:]))

    ours = f"import jaxstat as js; fit = js.glm({formula}, d, family='binomial')"
    theirs = f"import statsmodels.formula.api as smf; fit = smf.logit({formula}, d).fit(disp=0)"

    def peer() -> Call:
        import statsmodels  # noqa: F401

        return partial(process, theirs, "fit.params['age']", "fit.bse['age']")

    return Workload(partial(process, ours, "fit.coef[2]", "fit.se[2]"), {"statsmodels": peer})


@workload(2)
def least_squares(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """least squares, 1,000,000 x 50"""
    X = predictors(rng, size(1_000_000), size(50))
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(len(X))
    solvers = {"NumPy": partial(peers.numpy_lstsq, X, y), "SciPy": partial(peers.scipy_lstsq, X, y)}
    return Workload(lambda: answer(js.lm(X, y)), {**solvers, "scikit-learn": partial(peers.sklearn, "gaussian", X, y)})


@workload()
def own_family(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`responses`, with the Poisson written as a `Family`"""
    X, Y = count_data(rng, size(5000), size(2000), size(10))
    family = js.Family(lambda eta, y: y * eta - jnp.exp(eta))
    return Workload(partial(glm, family, X, Y), {"built-in": lambda: partial(glm, "poisson", X, Y)})


@workload(2)
def mle(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """censored regression by `mle`, 5,000 x 10"""
    Z = peers.with_ones(predictors(rng, size(5000), size(10)))
    y = np.maximum(Z @ rng.normal(0, 0.5, Z.shape[1]) + rng.standard_normal(len(Z)), 0)

    def loglik(params: Any, row: Any) -> Any:
        z = (row[1] - row[0] @ params[:-1]) / jnp.exp(params[-1])
        return jnp.where(row[1] > 0, -z * z / 2 - params[-1], jax.scipy.special.log_ndtr(z))

    return Workload(
        lambda: answer(js.mle(loglik, np.zeros(Z.shape[1] + 1), (Z, y))),
        {"statsmodels": partial(peers.statsmodels_censored, Z, y)},
    )


@workload(2)
def negative_binomial(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """2,000 negative binomial responses on one 500 x 5 design"""
    X, members = predictors(rng, size(500), size(5)), size(2000)
    mean = np.exp(rng.normal(2, 0.5, (members, 1)) + rng.normal(0, 0.15, (members, X.shape[1])) @ X.T)
    Y = rng.poisson(mean * rng.gamma(3, 1 / 3, mean.shape))
    return Workload(
        partial(glm, "negative_binomial", X, Y), {"statsmodels": partial(peers.statsmodels_negative_binomial, X, Y)}
    )


@workload()
def lm_bootstrap(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """least squares, 5,000 x 20, 2,000 resamples"""
    X, reps = predictors(rng, size(5000), size(20)), size(2000)
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(len(X))
    return Workload(
        lambda: js.bootstrap(js.lm(X, y), reps, seed=1).draws,
        {"NumPy": partial(peers.numpy_bootstrap, X, y, reps)},
        same_spread,
    )


@workload()
def lm_responses(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """5,000 least-squares responses on one 2,000 x 10 design"""
    X = predictors(rng, size(2000), size(10))
    Y = rng.standard_normal((size(5000), X.shape[1])) @ X.T + rng.standard_normal((size(5000), len(X)))
    solvers = {"NumPy": partial(peers.numpy_lstsq, X, Y), "SciPy": partial(peers.scipy_lstsq, X, Y)}
    return Workload(lambda: answer(js.lm(X, Y)), solvers)


@workload()
def groups(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """Poisson by 3,000 groups of 30 to 30,000 rows"""
    sizes = np.minimum(30 * (1 + rng.pareto(0.8, size(3000))), 30_000).astype(int)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, (y,) = count_data(rng, 1, len(labels), size(4))
    return Workload(
        partial(glm, "poisson", X, y, by=labels), {"statsmodels": partial(peers.statsmodels_groups, X, y, labels)}
    )


def _formula(rng: np.random.Generator, n: int) -> Workload:
    X, y = logit_data(rng, n, 4)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, g=rng.choice(list("pqrst"), n))
    formula = "y ~ a + b + c * d + g"

    def ours() -> tuple[Any, Any]:
        fit = js.glm(formula, frame, family="binomial")
        order = np.argsort(fit.names)
        return fit.coef[order], fit.se[order]

    return Workload(ours, {"statsmodels": partial(peers.statsmodels_formula, formula, frame)})


@workload()
def formula_small(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """logit formula with a factor, 500 rows"""
    return _formula(rng, size(500))


@workload()
def formula_large(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """logit formula with a factor, 1,000,000 rows"""
    return _formula(rng, size(1_000_000))


def compiled(function: Callable, *arrays: np.ndarray) -> Call:
    call, data = jax.jit(function), jax.device_put(arrays)
    return lambda: jax.device_get(call(*data))


@workload()
def vmap_responses(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`responses`, through the caller's jit and vmap"""
    X, Y = count_data(rng, size(5000), size(2000), size(10))
    ours = compiled(jax.vmap(partial(glm, "poisson"), (None, 0)), X, Y)
    return Workload(ours, {"glmax": partial(peers.glmax, "poisson", X, Y)})


@workload()
def vmap_datasets(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`datasets`, through the caller's jit and vmap"""
    X, Y = logit_data(rng, size(20_000), size(200), size(5))
    return Workload(
        compiled(jax.vmap(partial(glm, "binomial")), X, Y), {"glmax": partial(peers.glmax, "binomial", X, Y)}
    )


@workload()
def jit_small(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`small`, inside the caller's jit"""
    X, y = logit_data(rng, size(500), size(5))
    return Workload(compiled(partial(glm, "binomial"), X, y), {"glmax": partial(peers.glmax, "binomial", X, y)})


@workload()
def jit_large(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`large`, inside the caller's jit"""
    X, y = logit_data(rng, size(1_000_000), size(50))
    return Workload(
        compiled(partial(glm, "binomial"), X, y), {"scikit-learn": partial(peers.sklearn, "binomial", X, y)}
    )


def _beside_clean(family: str, clean: tuple, spoilt: tuple, hard: np.ndarray) -> Workload:
    """The peer is the same batch with no hard members, so 0.5 means twice its time."""
    warnings.simplefilter("ignore", js.FitWarning)

    def check(ours: Any, theirs: Any) -> None:
        assert not np.isfinite(ours[0][hard]).all(-1).any()
        np.testing.assert_allclose(ours[0][~hard], theirs[0][~hard], rtol=1e-6, atol=1e-9)

    return Workload(partial(glm, family, *spoilt), {"clean batch": lambda: partial(glm, family, *clean)}, check)


@workload()
def separated_datasets(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`datasets` with 5% completely separated"""
    X, Y = logit_data(rng, size(20_000), size(200), size(5))
    hard = rng.random(len(Y)) < 0.05
    return _beside_clean("binomial", (X, Y), (X, np.where(hard[:, None], X[..., 0] > 0, Y)), hard)


@workload()
def aliased_datasets(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`datasets` with 5% aliased"""
    X, Y = logit_data(rng, size(20_000), size(200), size(5))
    hard, spoilt = rng.random(len(Y)) < 0.05, X.copy()
    spoilt[hard, :, -1] = X[hard, :, 0] - X[hard, :, 1]
    return _beside_clean("binomial", (X, Y), (spoilt, Y), hard)


@workload()
def separated_responses(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """`responses` with an all-zero group in 5%"""
    X, Y = count_data(rng, size(5000), size(2000), size(10))
    X[:, 0] = X[:, 0] > 1
    hard = rng.random(len(Y)) < 0.05
    return _beside_clean("poisson", (X, Y), (X, np.where(hard[:, None] & (X[:, 0] > 0), 0, Y)), hard)
