"""jaxstat as a guest in the caller's process: bounded code, restored threads, no hangs, and early refusals."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg  # noqa: F401
import threadpoolctl
from numpy.testing import assert_allclose

import jaxstat as js
from jaxstat import backend
from jaxstat.code_cache import CodeCache
from jaxstat.engine import likelihood, memory


def counts(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, rng.poisson(np.exp(0.3 * X[:, 0]))


def poisson_loglik(rate, y):
    return y * rate[0] - jnp.exp(rate[0])


@pytest.fixture
def compilations(monkeypatch):
    """The functions that are compiled, from an empty cache."""
    compiled, compile_one = [], backend._compile
    monkeypatch.setattr(backend, "_executables", CodeCache(6000))
    monkeypatch.setattr(backend, "_compile", lambda *call: (compiled.append(call[0].__name__), compile_one(*call))[1])
    backend._calls_like.cache_clear()
    return compiled


def test_the_cache_drops_what_was_used_longest_ago():
    cache, built = CodeCache(10), []
    for key in "abacab":
        assert cache.find(key, lambda key=key: (built.append(key), (key.upper(), 4))[1]) == key.upper()
    assert built == ["a", "b", "c", "b"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("cache", ["_executables", "_jitted"])
def test_code_that_is_dropped_gives_back_its_mappings(monkeypatch, cache):
    monkeypatch.setattr(backend, cache, CodeCache(1))
    monkeypatch.setattr(backend, "CALLS_BEFORE_COMPILING", 1)

    def mappings_after(lengths):
        for n in lengths:
            X, y = counts(n, 2)
            js.glm(X, y, family="poisson") if cache == "_executables" else js.mle(poisson_loglik, np.zeros(1), y)
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    before = mappings_after([70, 90])
    assert mappings_after([110, 130, 170, 200]) - before < 150


def test_shapes_that_come_once_compile_nothing_of_their_own(compilations):
    for n, p in zip(range(100, 1100, 10), np.resize(np.arange(1, 12), 100), strict=True):
        js.glm(*counts(n, p), family="poisson")
    assert set(compilations) == {"_stacked"}


@pytest.mark.parametrize(
    "fit",
    [
        js.lm,
        js.quantreg,
        lambda X, y: js.glm(X, y, family="poisson"),
        lambda X, y: js.glm(X, y > 0, family="binomial", firth=True),
        lambda X, y: js.glm(X, y + X[:, 1] ** 2 // 1, family="negative_binomial", weights=1 + y % 2),
    ],
)
def test_a_frequent_shape_is_compiled_and_gives_the_same_fit(compilations, monkeypatch, fit):
    monkeypatch.setattr(backend, "CALLS_BEFORE_COMPILING", 3)
    X, y = counts(151, 3)
    X[4, 1] = np.nan
    stepped = fit(X, y)
    fit(X, y)
    assert "_small_kernel" not in compilations
    compiled = fit(X, y)
    assert "_small_kernel" in compilations
    assert (compiled.nobs, compiled.n_missing) == (stepped.nobs, stepped.n_missing) == (150, 1)
    assert_allclose(compiled.coef, stepped.coef, atol=1e-7)
    assert_allclose(compiled.se, stepped.se, rtol=1e-6)


def test_nearby_lengths_of_mle_data_share_their_code(monkeypatch):
    monkeypatch.setattr(backend, "_jitted", cache := CodeCache(8000))
    for n in range(200, 212):
        y = counts(n, 1, n)[1]
        fit = js.mle(poisson_loglik, np.zeros(1), y, cov="HC0")
        assert (fit.nobs, fit.n_missing, fit.influence().shape) == (n, 0, (n, 1))
        assert_allclose([fit.coef[0], fit.se[0]], [np.log(y.mean()), y.std() / y.mean() / n**0.5], rtol=1e-7)
    assert len(cache._programs) == 2


def test_fits_in_threads_leave_blas_as_it_was():
    def threads():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]

    expected = threads()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: js.glm(*counts(n, 10), family="poisson"), [20_000, 100_000] * 4))
        assert threads() == expected
        # Nor does a thread of the pool keep control of it.
        with threadpoolctl.threadpool_limits(1, "blas"):
            assert set(threads()) == {1}


FORKING = """
import multiprocessing, warnings
import jax.numpy as jnp, numpy as np, jaxstat as js
warnings.simplefilter("ignore")
x = np.arange(40.0); y = (x * 7) % 5
CALLS = {
    "lm": lambda: js.lm(x, y),
    "glm": lambda: js.glm(x, y, family="poisson"),
    "batch": lambda: js.glm(x, np.stack([y, y + 1]), family="poisson"),
    "mle": lambda: js.mle(lambda p, y: -(y - p[0]) ** 2, np.zeros(1), y),
    "delta": lambda: js.lm(x, y).delta(jnp.exp),
    "statistic": lambda: js.bootstrap(js.lm(x, y), 20, statistic=lambda fit: fit.coef**2),
    "simulate": lambda: js.simulate(lambda key: jnp.ones(3), jnp.mean, 10),
    "jax input": lambda: js.lm(on_device, y).fitted,
}
def attempt(name):
    try:
        CALLS[name]()
    except RuntimeError as error:
        return "refused" if "spawn" in str(error) else repr(error)
    return "ran"
def in_child(names):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map_async(attempt, names).get(30)
assert in_child(["glm"]) == ["ran"]
on_device = jnp.asarray(x) + 1
found = in_child(list(CALLS))
assert found[:-1] == ["ran"] + ["refused"] * (len(CALLS) - 2) and found[-1] in ("ran", "refused"), found
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_works_or_refuses_and_never_hangs():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "request_",
    [
        lambda: js.lm(np.ones((4000, 300)), np.ones(4000), by=np.arange(4000) // 2),
        lambda: js.glm(np.ones((10, 300)), np.ones((2000, 10)), family="poisson"),
        lambda: js.lm(np.arange(5.0), np.ones((20_000, 5))).predict(np.ones(20_000)),
        lambda: js.lm(np.random.default_rng(0).normal(size=(2000, 40)), np.ones((500, 2000))).influence(),
        lambda: js.mle(poisson_loglik, np.zeros(10**7), np.ones(3)),
    ],
)
def test_an_oversized_request_is_refused(monkeypatch, request_):
    monkeypatch.setattr(memory, "total_memory", lambda: 2**29)
    with pytest.raises(js.DataError, match=r"half the memory|the limit is"):
        request_()


@pytest.mark.filterwarnings("ignore::jaxstat.FitWarning")
def test_a_hard_member_costs_its_own_steps_alone(monkeypatch):
    rng = np.random.default_rng(5)
    X = np.c_[np.resize([0, 0, 1, 1, 0, 0], 12), np.resize([0, 0, 0, 0, 1, 1], 12), np.repeat([0, 1], 6)] * 1.0
    offset = rng.normal(0, 0.35, 12)
    Y = rng.negative_binomial(2, 2 / (2 + np.exp(rng.normal(-0.5, 2, (3000, 1)) + offset)))
    sizes, evaluate = [], likelihood.Likelihood.evaluate

    def counting(self, point, with_curvature):
        sizes.extend([len(point)] if isinstance(point, np.ndarray) else [])
        return evaluate(self, point, with_curvature)

    monkeypatch.setattr(likelihood.Likelihood, "evaluate", counting)
    batch = js.glm(X, Y, family="negative_binomial", offset=offset)
    assert len(sizes) < 300 and sum(sizes) < 20 * np.count_nonzero(batch.status)
    for i in rng.choice(np.flatnonzero((batch.status > 0) & Y.any(1)), 15):
        alone = js.glm(X, Y[i], family="negative_binomial", offset=offset)
        assert alone.status == batch.status[i]
        assert_allclose([alone.loglik, 1 / alone.theta], [batch.loglik[i], 1 / batch.theta[i]], atol=1e-6)
