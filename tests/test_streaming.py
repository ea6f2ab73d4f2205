import tracemalloc

import numpy as np
import pytest
from support import close, quietly, same_fit

import jaxstat as js
from jaxstat.engine import memory

ROWS = 300_000


@pytest.fixture(autouse=True)
def least_budget():
    js.set_memory_budget(2**24)
    yield
    js.set_memory_budget(None)


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """48 MB in single precision, so 96 MB as a design: some columns nearly collinear, one aliased, a few holes."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("mapped") / "X.npy"
    X = rng.normal(size=(ROWS, 40)).astype(np.float32)
    X[:, 0] += 1000
    X[:, 37] = X[:, 2] + 1e-4 * X[:, 37]
    X[:, 38], X[:, 39] = X[:, 38] > 0, X[:, 38] <= 0
    X[::50_000, 3] = np.nan
    np.save(path, X)
    return np.load(path, mmap_mode="r"), rng.poisson(np.exp(0.2 * X[:, 1] + 0.1 * X[:, 38]))


def within_budget(call):
    call()
    tracemalloc.start()
    try:
        found, peak = call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**24
    return found


@pytest.mark.parametrize("columns", [slice(36), slice(None)])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_regressions_stream(mapped, family, columns):
    X, y = mapped[0][:, columns], mapped[1]
    options = dict(family=family, cov="HC3", offset=np.linspace(0, 0.1, ROWS))

    def summarised():
        fit = js.glm(X, y, **options)
        return fit, str(fit)

    with quietly():
        fit = within_budget(summarised)[0]
        js.set_memory_budget(None)
        # As a member of a batch, the same model is fitted by other code, in memory.
        expected = js.glm(X, y[None], **options)[0]
    same_fit(fit, expected, ("coef", "se", "deviance", "null_deviance", "status", "n_missing"))
    assert np.isnan(fit.coef).sum() == (X.shape[1] == 40)


def test_firth_streams(mapped):
    X, y = mapped[0][:, :8], mapped[1]
    fit = within_budget(lambda: js.glm(X, y, family="poisson", firth=True))
    js.set_memory_budget(None)
    same_fit(fit, js.glm(X, y[None], family="poisson", firth=True)[0], ("coef", "se", "status", "n_missing"))


def test_pca_and_screen_stream(mapped):
    X, y = mapped[0][:, 4:], mapped[1]
    for table in (X[:, :30], X):
        expected = np.linalg.svd(table - table.mean(0, float), compute_uv=False) ** 2 / (ROWS - 1)
        close(within_budget(lambda table=table: js.pca(table).variances), expected, 1e-7, 1e-20)
    wide = mapped[0].reshape(3000, -1)
    for family in ("gaussian", "poisson"):
        fit = js.glm(X[:3000, :2], y[:3000], family=family)
        found = within_budget(lambda fit=fit: js.screen(fit, wide))
        for j in (3, 3999):
            close(found.stat[j], js.glm(np.c_[X[:3000, :2], wide[:, j]], y[:3000], family=family).stat[-1], 1e-6)


def test_what_cannot_stream_is_refused_if_it_will_not_fit(mapped, monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 2**28)
    with pytest.raises(js.DataError, match="300,000 rows are held in memory"):
        js.glm(mapped[0][:, :39], mapped[1] * (mapped[0][:, 38] == 0), family="poisson")


def test_the_budget_changes_blocks_and_not_results():
    rng = np.random.default_rng(0)
    fit, least = js.lm(rng.normal(size=(600, 3)), rng.normal(size=600)), memory.block_elements()
    small = js.bootstrap(fit, 500, seed=0).draws
    js.set_memory_budget(None)
    assert memory.block_elements() > least
    close(small, js.bootstrap(fit, 500, seed=0).draws)
    with pytest.raises(js.DataError, match="16 MiB"):
        js.set_memory_budget(100)
