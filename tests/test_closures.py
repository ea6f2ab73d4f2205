"""A user's function is traced again whenever what it reads has changed, and otherwise once."""

import dataclasses
import math
import pickle
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import close

import jaxstat as js
from jaxstat.families.closures import content_key
from jaxstat.families.staging import stage

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 2))
FIT = js.lm(X, X @ [1, 2] + rng.normal(size=40))
FACTOR = 1.0


def factor():
    return FACTOR


def multiple(function):
    """For a function that is some multiple of the second coefficient."""
    found = FIT.delta(function)
    close(found.se / FIT.se[1], found.coef / FIT.coef[1])
    return pytest.approx(float(found.coef[0] / FIT.coef[1]))


@pytest.mark.parametrize(
    "function", [lambda b: FACTOR * b[1], lambda b: factor() * b[1], lambda b: sum(FACTOR * v for v in [b[1]])]
)
def test_a_changed_global_is_seen(function, monkeypatch):
    for value in (2.0, 3.0, 2.0):
        monkeypatch.setitem(globals(), "FACTOR", value)
        assert multiple(function) == value


def test_changes_in_place_are_seen(tmp_path):
    small, large, table, settings = np.ones(1), np.ones(100_000), {"a": [1.0]}, types.SimpleNamespace(a=1.0)
    module, path = types.ModuleType("own"), str(tmp_path / "value.npy")

    def marked(b):
        return marked.value * b[1]

    def times(values, b):
        return values[0] * b[1]

    functions = [
        lambda b: small[0] * b[1],
        lambda b: large[-1] * b[1],
        lambda b: table["a"][0] * b[1],
        lambda b: settings.a * b[1],
        lambda b: module.a * b[1],
        lambda b, own=small: own[0] * b[1],
        lambda b: np.load(path) * b[1],
        partial(times, small),
        marked,
    ]
    for value in (2.0, 3.0):
        small[0] = large[-1] = table["a"][0] = settings.a = module.a = marked.value = value
        np.save(path, value)
        assert [multiple(function) for function in functions] == [value] * len(functions)


def test_an_array_that_goes_back_to_its_values_gives_its_first_result():
    weights = np.array([0.0, 2.0, 0.0])

    def function(b):
        return b @ weights

    assert multiple(function) == 2
    first, weights = weights, weights.copy()
    first[1] = 5
    assert multiple(function) == 2


def test_a_plain_function_is_traced_once(monkeypatch):
    def scaled(size):
        return lambda b: size * jnp.exp(b[1]) / math.pi + jax.scipy.special.expit(b[2])

    first, traces, trace = FIT.delta(scaled(2.0)), [], jax.make_jaxpr
    monkeypatch.setattr(jax, "make_jaxpr", lambda *args, **options: traces.append(args) or trace(*args, **options))
    assert FIT.delta(scaled(2.0)).se == first.se and not traces
    assert FIT.delta(scaled(3.0)).se != first.se and traces


def test_keys_tell_values_apart():
    values = [0.0, -0.0, 0, False, "0", (0,), [0], np.zeros(1), np.zeros(1, int), np.zeros(()), {0: 0}, jnp.exp, np.exp]
    keys = [content_key(lambda value=value: value) for value in values]
    assert None not in keys and len(set(keys)) == len(keys)
    for opaque in (rng, jax.jit(factor), np.random.normal, np.array([rng]), print):
        assert content_key(lambda opaque=opaque: opaque) is None


def test_impure_functions_run_at_every_call(tmp_path):
    path, queue = tmp_path / "value.txt", []

    def noise(library):
        return library.random.normal()

    def step(total, value):
        return total + queue[0] * value, None

    def noisy(b):
        return noise(np) * b[1]

    def scanned(b):
        return jax.lax.scan(step, 0.0, b[1:2])[0]

    assert content_key(scanned) is None  # JAX would give the first trace of `step` for any later `queue`.
    assert FIT.delta(noisy).coef != FIT.delta(noisy).coef
    for value in (2, 3, 3):
        path.write_text(str(value))
        assert multiple(lambda b, name=str(path): np.fromregex(name, r"(\d)", [("a", float)])["a"][0] * b[1]) == value
        queue.append(value)
        assert multiple(lambda b: queue.pop() * b[1]) == value and not queue


def test_looking_at_what_a_function_reads_runs_none_of_it():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Parameters:
        mean: jax.Array

        def __post_init__(self):
            assert self.mean.ndim == 1

    settings, huge, deleted = Settings(a=2.0), 10**5000, jnp.ones(2)
    deleted.delete()
    assert multiple(lambda b: settings.a * b[1]) == 2
    assert multiple(lambda b: huge % 7 * b[1]) == huge % 7
    assert multiple(lambda b, unused=deleted: b[1]) == 1
    close(js.mle(lambda p, y: -((y - p.mean[0]) ** 2), Parameters(np.zeros(1)), X[:, 0]).coef, X[:, 0].mean())


def with_slope(slope, kind):
    """The identity, with another derivative."""
    if kind == "reverse":
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, bar: (slope * bar,))
    else:
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda at, dot: (function(*at), slope * dot[0]))
    return function


@pytest.mark.parametrize("kind", ["forward", "reverse"])
def test_a_changed_derivative_is_seen(kind):
    def fit(slope):
        function = with_slope(slope, kind)
        return js.mle(lambda p, y: -((y - function(p[0])) ** 2) / 2, np.array([X[:, 0].mean()]), X[:, 0])

    for slope in (1.0, 2.0):
        curvature = slope**2 if kind == "forward" else slope  # A reverse rule is used once in a Hessian.
        close(fit(slope).se, 1 / np.sqrt(curvature * len(X)))
        if kind == "forward":
            close(FIT.delta(with_slope(slope, kind)).se, slope * FIT.se)
    assert len({stage("f", with_slope(2.0, kind), np.zeros(()))[0] for _ in range(2)}) == 1


def test_a_fit_is_stored_with_its_own_function():
    def model(centre):
        return lambda params, y: -((y - params[0] - centre[0]) ** 2) / 2

    centre = [1.0]
    js.mle(model(centre), np.zeros(1), X[:, 0])
    fit = js.mle(model([1.0]), np.zeros(1), X[:, 0])
    centre[0] = 7.0
    close(pickle.loads(pickle.dumps(fit)).coef, X[:, 0].mean() - 1)


@pytest.mark.parametrize("rows", [3, 1500])
def test_known_densities_follow_their_parameters(rows):
    new = np.random.default_rng(1).normal(size=(rows, 2))
    for shift in (0.5, 1.5):
        centres = (0.0, shift)
        rule = js.bayes_rule([lambda x, c=c: jax.scipy.stats.norm.logpdf(x, c).sum() for c in centres])
        expected = special.softmax([stats.norm.logpdf(new, c).sum(1) for c in centres], axis=0)
        close(rule.posterior(new), expected.T)
