import _thread
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import close, quietly, same_fit, sample

import jaxstat as js
from jaxstat.engine import blocks, memory

FIELDS = ("coef", "se", "pvalue", "loglik", "deviance", "null_deviance", "nobs", "n_missing", "df_resid", "status")


def alone(X, y, **options):
    """Through a frame, which takes another route through the engine than a batch does."""
    return js.glm(pd.DataFrame(X), y, **options)


@pytest.mark.parametrize(
    ("family", "link"), [("gaussian", "identity"), ("binomial", "probit"), ("poisson", "identity"), ("gamma", "log")]
)
@pytest.mark.parametrize("varying", ["y", "X", "freq"])
def test_a_member_equals_the_fit_made_alone(family, link, varying):
    rng = np.random.default_rng(0)
    X, Y = sample(family, link, n=300, members=(37,))
    data = dict(X=X, y=Y[0], freq=rng.integers(0, 3, len(X)), offset=rng.normal(0, 0.01, len(X)))
    batch = dict(X=X + rng.normal(0, 0.2, (37, *X.shape)), y=Y, freq=rng.integers(0, 3, Y.shape).astype(float))[varying]
    batch[3, :5] = batch[36, 9] = np.nan
    data[varying] = batch
    options = dict(family=family, link=link, cov="expected")
    fit = js.glm(data.pop("X"), data.pop("y"), **data, **options)
    assert len(fit) == 37
    for i in (0, 3, 36):
        own = {"X": X, "y": Y[0], **data, varying: batch[i]}
        single = alone(own.pop("X"), own.pop("y"), **own, **options)
        same_fit(fit[i], single, (*FIELDS, "fitted"))
        for field in (*FIELDS, "fitted"):
            close(getattr(fit, field)[i], getattr(single, field), 1e-6)
        close(fit.predict(X[:3], offset=0)[i], single.predict(X[:3], offset=0))


@pytest.mark.parametrize("shared", [True, False])
def test_a_large_batch_keeps_double_precision(shared):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(700, 3) if shared else (1600, 700, 3)) * [1e-25, 1, 1e3] + [0, 1e5, 0]
    Y = rng.poisson(np.exp(rng.normal(1, 2, (1600, 1)) + 1e-3 * X[..., 2]))
    fit = js.glm(X, Y, family="poisson")
    for i in (0, 801, 1599):
        single = alone(X if shared else X[i], Y[i], family="poisson")
        close((fit.coef[i] - single.coef) / single.se, 0, atol=1e-8)
        close(fit.se[i], single.se, 1e-7, 0)


def test_least_squares_responses():
    rng = np.random.default_rng(2)
    X, Y = rng.normal(size=(50, 3)), rng.normal(size=(128, 50))
    fit = js.lm(X, Y)
    close(fit.coef, np.linalg.lstsq(np.c_[np.ones(50), X], Y.T)[0].T)
    same_fit(fit[77], js.lm(X, Y[77]), ("se", "r2", "adj_r2", "sigma", "aic"))
    close(fit.f_test.pvalue[77], fit[77].f_test.pvalue)


def test_responses_from_a_formula_and_from_a_frame():
    d = js.datasets.election()
    names = ["tv_news", "party", "income"]
    d.loc[3, "party"] = np.nan
    fits = (
        js.glm("~ age + C(education)", d, y=d[names], family="poisson"),
        js.glm("~ age + C(education)", data=d, y=d[names].to_numpy().T, family="poisson"),
        js.glm("tv_news + party + income ~ age + C(education)", d, family="poisson"),
    )
    for fit in fits:
        for i, name in enumerate(names):
            same_fit(fit[i], js.glm(f"{name} ~ age + C(education)", d, family="poisson"), FIELDS)
    table = fits[0].table()
    assert table.index.names == ["member", "term"] and (table.status == 0).all()
    assert table.coef["party", "age"] == fits[0].group("party").coef[1]
    assert js.glm(d[["age"]], d[["party"]], family="poisson").coef.shape == (2,)


def test_groups_of_very_unequal_size():
    rng = np.random.default_rng(3)
    sizes = {"huge": 40_000, "a": 9, "b": 16, "c": 17, "d": 700, "e": 2}
    d = pd.DataFrame(dict(g=np.repeat(list(sizes), list(sizes.values())))).sample(frac=1, random_state=0)
    d = d.assign(x=rng.normal(size=len(d)), w=rng.uniform(1, 2, len(d)), y=rng.gamma(5, size=len(d)))
    d.iloc[np.flatnonzero(d.g == "c")[0], 1] = d.iloc[np.flatnonzero(d.g == "d")[0], 0] = np.nan
    options = dict(family="gamma", link="log", weights="w")
    fit = js.glm("y ~ x", d, by="g", **options)
    assert fit.groups == sorted(sizes)
    for i, label in enumerate(fit.groups[:4] + fit.groups[5:]):
        i += i == 4
        single, rows = js.glm("y ~ x", d[d.g == label], **options), (d.g == label).to_numpy()
        same_fit(fit.group(label), single, FIELDS)
        for field in FIELDS:
            close(getattr(fit, field)[i], getattr(single, field), 1e-6)
        close(fit.fitted[rows], single.fitted)
        close(fit.predict(d)[rows], single.fitted)
    assert np.isnan(fit.group("e").se).all() and np.isnan(fit.fitted[d.g.isna()]).all()
    assert "1 rows dropped for a missing group" in str(fit)
    assert fit[1:3].groups == ["b", "c"]
    with pytest.raises(js.DataError, match=r"'g'.*'z'"):
        fit.predict(dict(x=[0], g=["z"]))


def test_a_group_loses_every_coefficient_that_would_change_its_meaning():
    d = pd.DataFrame(dict(site=list("pppppppqqqqq"), arm=list("aabbcccbbccc"), x=[1, 2, 4, 3, 5, 7, 6, 2, 1, 5, 9, 3]))
    d = d.assign(y=np.sin(np.arange(12)), twice=2 * d.x)
    with pytest.warns(js.FitWarning, match="2 RANK_DEFICIENT"):
        fit = js.lm("y ~ arm + x + twice", d, by="site")
    assert fit.estimated.tolist() == [[True, True, True, True, False], [False, False, False, True, False]]
    own = js.lm("y ~ arm + x", d[d.site == "q"])
    close([fit.coef[1, 3], fit.se[1, 3], fit.df_resid[1]], [own.coef[2], own.se[2], own.df_resid])
    close(
        fit.predict(dict(site=["q", "q"], arm=["a", "b"], x=[1, 1], twice=[2, 2])),
        [np.nan, *own.predict(dict(arm=["b"], x=[1]))],
    )


def test_bad_members_get_a_code_and_leave_the_others_alone():
    X, Y = sample("poisson", "log", members=(6,))
    spoilt = Y.copy()
    spoilt[1, 0], spoilt[2, 5], spoilt[3], spoilt[4] = -1, np.inf, np.nan, 0
    with pytest.warns(js.FitWarning, match="2 OK, 1 SEPARATED, 3 INVALID") as caught:
        fit = js.glm(X, spoilt, family="poisson")
    assert len(caught) == 1
    close(fit.coef[[0, 5]], js.glm(X, Y, family="poisson").coef[[0, 5]])
    for field in ("coef", "se", "cov", "pvalue", "loglik", "aic", "deviance", "null_deviance", "fitted", "df_resid"):
        assert np.isnan(getattr(fit, field)[1:4]).all(), field
    assert "INVALID" in str(fit) and "INVALID" in str(fit[1]) and np.isnan(fit.predict(X[:2])[1]).all()
    with quietly():
        assert (js.glm(X, Y, family="poisson", max_iter=1).status == js.Status.NOT_CONVERGED).all()


def test_a_fault_in_what_the_members_share_is_raised():
    X, Y = sample("poisson", "log", members=(3,))
    X[4, 1] = np.inf
    with pytest.raises(js.DataError, match=r"'x1' is infinite in row 4"):
        js.glm(X, Y, family="poisson")


def test_least_squares_responses_with_holes_weights_and_a_near_exact_fit():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(50, 1, (60, 3)), rng.normal(size=(7, 60))
    X = np.c_[X, X[:, 0]]
    Y[1], Y[2, 5], Y[3, 0], Y[4, 9], X[8, 1] = 1e7 * X[:, 1] + Y[1], np.nan, np.nan, np.inf, np.nan
    options = dict(weights=np.r_[0, rng.uniform(1, 2, 59)], offset=rng.normal(size=60))
    with quietly():
        batch = js.lm(X, Y, **options)
        for i in (0, 1, 2, 3):
            same_fit(batch[i], js.lm(X, Y[i], **options), ("coef", "se", "rss", "nobs", "n_missing", "status"), 1e-5)
        whole = js.lm(X[:, :3], Y[5:])
    assert batch.status[4] == js.Status.INVALID
    close(whole.se**2, np.diagonal(whole.cov, axis1=1, axis2=2))


def test_host_memory_does_not_grow_with_the_input():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(4000, 1)), rng.integers(0, 2, (12_000, 4000), np.int8)
    js.lm(X, Y)  # The compiler's memory is not counted.
    tracemalloc.start()
    fit = js.lm(X, Y)
    assert np.isfinite(fit.r2).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (24 + 16 * memory.core_count()) * 2**20 < Y.size * 8 or memory.core_count() > 16


def test_only_long_work_shows_progress_and_only_on_a_terminal(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "PROGRESS_DELAY", 0)
        blocks.run_blocks(abs, range(-9, 0), "counting")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert blocks.run_blocks(abs, range(-9, 0), "counting") == list(range(9, 0, -1))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(blocks, "PROGRESS_DELAY", 0)
    assert blocks.run_blocks(abs, range(-9, 0), "counting") == list(range(9, 0, -1))
    assert "counting" in capsys.readouterr().err


def test_an_interrupt_stops_the_remaining_blocks():
    started = []

    def work(block):
        started.append(block)
        if block == 20:
            _thread.interrupt_main()
        threading.Event().wait(0.005)

    with pytest.raises(KeyboardInterrupt):
        blocks.run_blocks(work, range(3000), "waiting")
    count = len(started)
    threading.Event().wait(0.05)
    assert len(started) == count < 1500
