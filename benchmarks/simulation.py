"""Simulation studies, and jobs whose memory matters."""

import tempfile
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxstat as js
from benchmarks import peers
from benchmarks.harness import Workload
from benchmarks.workloads import glm, logit_data, predictors, same_spread, workload


def logit_generator(n: int, p: int) -> Callable:
    def generate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, second = jax.random.split(key)
        X = jax.random.normal(first, (n, p))
        return X, jax.random.bernoulli(second, jax.nn.sigmoid(X @ np.linspace(-0.5, 0.5, p) - 0.3))

    return generate


@workload(2)
def simulate(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """30,000 simulated logits of 100 x 3"""
    n, p, reps, seed = size(100), size(3), size(30_000), int(rng.integers(1000))
    generate = logit_generator(n, p)
    return Workload(
        lambda: js.simulate(generate, lambda data: js.glm(*data, family="binomial"), reps, seed=seed).coef,
        {"statsmodels": partial(peers.statsmodels_simulation, n, np.r_[-0.3, np.linspace(-0.5, 0.5, p)], reps)},
        same_spread,
    )


@workload()
def long_bootstrap(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """least squares, 50,000 x 20, 20,000 resamples"""
    X = predictors(rng, size(50_000), size(20))
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(len(X))
    return Workload(lambda: js.bootstrap(js.lm(X, y), size(20_000), seed=1).draws, {})


@workload()
def mapped(rng: np.random.Generator, size: Callable[[int], int]) -> Workload:
    """one logit, 8,000,000 x 25 in single precision, from a memory-mapped file"""
    part, y = logit_data(rng, size(500_000), size(25))
    X = np.memmap(tempfile.TemporaryFile(), np.float32, "w+", shape=(16 * len(part), part.shape[1]))  # noqa: SIM115
    X.reshape(16, *part.shape)[:] = part
    y = np.tile(y, 16)
    return Workload(partial(glm, "binomial", X, y), {"scikit-learn": partial(peers.sklearn, "binomial", X, y)})
