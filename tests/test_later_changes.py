"""Nothing that the caller changes after a call alters its result: it keeps the value, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat.data import kept
from jaxstat.engine import digests
from jaxstat.snapshots import snapshot


@pytest.fixture
def uncopied(monkeypatch):
    """Small arrays are treated as large ones are."""
    monkeypatch.setattr(kept, "COPY_MAX_BYTES", 2000)
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 1024)


@pytest.fixture
def hashed(monkeypatch):
    """The bytes that have been hashed."""
    sizes, digest = [], digests._digest
    monkeypatch.setattr(digests, "_digest", lambda block: (sizes.append(block.nbytes), digest(block))[1])
    return sizes


def rows(n=300, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, X[:, 0] + rng.normal(size=n)


LAYOUTS = {
    "rows": lambda a: a.copy(),
    "columns": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_swap_or_edit_changes_the_hash(layout):
    rng = np.random.default_rng(1)
    array = LAYOUTS[layout](rng.normal(size=(20_000, 5)))
    watched = kept.Watched(array)
    for i, j in [(0, 1021), (0, 19_999), *rng.choice(20_000, (20, 2), replace=False)]:
        array[[i, j]] = array[[j, i]]
        assert not watched.is_intact()
        array[[i, j]] = array[[j, i]]
        array[i, j % 5] *= -1
        assert not watched.is_intact() and not watched.is_intact(i)
        array[i, j % 5] *= -1
    assert watched.is_intact()


USES = {
    "residuals": lambda fit: fit.residuals(),
    "leverage": lambda fit: fit.leverage,
    "interval": lambda fit: fit.interval(),
    "influence": lambda fit: fit.influence(),
    "profile": lambda fit: fit.confint(method="profile"),
    "vif": lambda fit: fit.vif,
    "bootstrap": lambda fit: js.bootstrap(fit, 10),
    "cross_validate": js.cross_validate,
    "anova": js.anova,
    "jit": lambda fit: jax.jit(lambda inner: inner.residuals())(fit),
}


@pytest.mark.parametrize("use", USES)
def test_a_changed_input_is_refused_by_all_that_need_it(uncopied, use):
    X, y = rows()
    fit, expected = js.lm(X, y), js.lm(X.copy(), y.copy())
    X[5, 1] += 1
    with pytest.raises(js.DataError, match="X was changed"):
        USES[use](fit)
    assert_array_equal(fit.se, expected.se)
    assert_array_equal(fit.predict(np.ones((2, 3))), expected.predict(np.ones((2, 3))))


def test_several_responses_notice_a_changed_design(uncopied):
    X, y = rows()
    fit = js.mlm(X, np.c_[y, y**2])
    X[5, 1] += 1
    for use in (lambda: fit.fitted, fit.residuals, lambda: fit.response(1).residuals()):
        with pytest.raises(js.DataError, match="X was changed"):
            use()
    assert np.isfinite(fit.coef).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_members_keep_their_data_or_refuse(uncopied, layout):
    X, _ = rows(50)
    Y = LAYOUTS[layout](np.random.default_rng(2).normal(size=(200, 50)))
    fit, expected = js.lm(X, Y), js.lm(X, Y[3].copy())
    before = fit[3], fit[2:5][1]
    Y[3] *= 10
    for member in before:
        assert_allclose(member.residuals(), expected.residuals(), atol=1e-12)
    for member in (fit[3], fit[2:5][1], fit[[3, 150]][0]):
        assert_allclose(member.coef, expected.coef)
        with pytest.raises(js.DataError, match="y was changed"):
            member.residuals()


def test_a_large_member_is_watched_in_its_turn(uncopied):
    X = np.random.default_rng(3).normal(size=(4, 300, 3))
    members = js.lm(X, X[..., 0] ** 2)[1], js.pca(X)[1]
    X[1, 7] = 0
    for use in (members[0].residuals, lambda: members[1].scores):
        with pytest.raises(js.DataError, match="X was changed"):
            use()


def test_data_are_hashed_once_a_call_and_once_for_all_members(uncopied, hashed):
    X, y = rows()
    fit = js.lm(X, y, cov="HC3")
    hashed.clear()
    str(fit)
    assert sum(hashed) == X.nbytes + y.nbytes
    Y = np.random.default_rng(2).normal(size=(200, 128))
    batch = js.lm(np.arange(128.0), Y)
    hashed.clear()
    assert len([member.rss for member in batch]) == 200
    assert sum(hashed) == Y.nbytes


FRAMES = {
    "dict": dict,
    "pandas": pd.DataFrame,
    "pandas without a copy": lambda columns: pd.DataFrame(columns, copy=False),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "series": lambda columns: {name: pd.Series(values, copy=False) for name, values in columns.items()},
}


@pytest.mark.parametrize("library", FRAMES)
def test_a_column_that_is_named_after_the_fit_is_as_it_was(library):
    X, y = rows(60)
    columns = {"x": X[:, 0].copy(), "y": y, "fold": np.arange(60) % 4}
    fit = js.lm("y ~ x", FRAMES[library](columns))
    expected = js.cross_validate(fit, columns["fold"]).loss
    columns["fold"][:] = np.arange(60) // 15
    columns["x"][:] = 0
    try:
        assert js.cross_validate(fit, "fold").loss == expected
    except js.DataError as error:
        assert "'fold' was changed" in str(error)


def test_a_frame_may_be_written_to_after_the_fit():
    X, y = rows(60)
    labels = ["abcd"[i % 4] for i in range(60)]
    frames = [make({"x": X[:, 0], "y": y, "fold": list(labels)}) for make in (dict, pd.DataFrame, pl.DataFrame)]
    fits = [js.lm("y ~ x", frame) for frame in frames]
    frames[0]["fold"][0] = frames[1].loc[0, "fold"] = frames[2][0, "fold"] = "b"
    for fit in fits:
        assert js.cross_validate(fit, "fold").loss == js.cross_validate(fit, labels).loss


def test_a_snapshot_holds_all_that_a_function_reads():
    settings, table = {"factor": 2.0}, np.ones(2)

    def inner(x):
        return settings["factor"] * x

    def outer(x, shift=table):
        return jax.vmap(inner)(x) + shift if x.ndim == 1 else outer(x[0])

    frozen = snapshot({"outer": outer, "wrapped": jax.grad(inner), "library": np.exp})
    settings["factor"], table[:] = 7.0, 0
    assert_array_equal(frozen["outer"](np.ones((1, 2))), [3, 3])
    assert frozen["wrapped"](1.0) == 2 and frozen["library"] is np.exp


def test_a_rule_keeps_the_densities_that_it_was_given():
    means = {"a": 0.0, "b": 2.0}
    rule = js.bayes_rule({name: lambda row, name=name: -((row[0] - means[name]) ** 2) / 2 for name in means})
    means["b"] = -2.0
    assert_allclose(rule.posterior(np.array([[1.0], [2.0]]))[:, 1], 1 / (1 + np.exp([0, -2])))


@pytest.mark.parametrize("several", [False, True])
def test_a_corrected_rule_for_a_library_function_is_used(several):
    fit = js.lm(*rows(60, 1))
    for slip in (2.0, 1.0):
        exp = jax.custom_jvp(jnp.exp)
        if several:
            exp.defjvps(lambda tangent, value, x, slip=slip: slip * value * tangent)
        else:
            exp.defjvp(lambda at, tangents, slip=slip: (jnp.exp(at[0]), slip * jnp.exp(at[0]) * tangents[0]))
        assert_allclose(fit.delta(lambda b, exp=exp: exp(b[0])).se, slip * np.exp(fit.coef[0]) * fit.se[0])


def test_a_fit_keeps_the_derivative_rule_that_it_had():
    y, settings = rows(40)[1], {"slope": 1.0}

    @jax.custom_jvp
    def loglik(mean, y):
        return -((y - mean) ** 2) / 2

    @loglik.defjvp
    def rule(at, tangents):
        return loglik(*at), settings["slope"] * (at[1] - at[0]) * (tangents[0] - tangents[1])

    fit = js.mle(lambda p, y: loglik(p[0], y), np.zeros(1), y)
    settings["slope"] = 3.0
    loglik.defjvp(lambda at, tangents: (loglik(*at), 0 * tangents[0]))
    assert_allclose(fit.influence()[:, 0], (y - y.mean()) / 40)
    assert_allclose(fit.confint(method="profile"), fit.confint())
