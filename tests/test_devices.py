import os
import pickle
import socket
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, quietly, sample

import jaxstat as js
from jaxstat import backend
from jaxstat.engine import devices


def start(output, *arguments):
    clean = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, Path(__file__).with_name("device_jobs.py"), output, *map(str, arguments)]
    return subprocess.Popen(command, env=clean | {"JAX_PLATFORMS": "cpu"})


def finish(processes, outputs):
    try:
        # One that fails would keep the other waiting for minutes.
        deadline = time.monotonic() + 400
        while (
            None in (codes := [process.poll() for process in processes])
            and not any(codes)
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        assert codes == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads(output.read_bytes()) for output in outputs]


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    output = tmp_path_factory.mktemp("one") / "result0"
    return finish([start(output, 1)], [output])[0]


def check(one, found, shares, count):
    for job, expected in one[0].items():
        np.testing.assert_allclose(found[job], expected, 1e-7, 1e-10, err_msg=job)
        blocks = Counter(block for own in shares[job].values() for block in own)
        assert [min(map(blocks.get, own)) for own in shares[job].values()] == [1] * count, f"a device idled in {job}"
    np.testing.assert_array_equal(found["simulate"], one[0]["simulate"])


def test_four_devices_all_work_and_agree_with_one(one, tmp_path):
    ((found, shares, extra),) = finish([start(tmp_path / "result0", 4)], [tmp_path / "result0"])
    check(one, found, shares, 4)
    assert extra["stayed"] and extra["homes"] == {3}
    close(extra["spread"], found["tall"])
    close(extra["screen"], found["lm_screen"])
    close([extra["pca"], extra["traced"]], [one[2]["pca"]] * 2)
    for name in ("last", "firth", "aliased"):
        close(extra[name], one[2][name])


def test_two_processes_equal_one(one, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    outputs = [tmp_path / f"result{rank}" for rank in range(2)]
    first, second = finish([start(output, 1, port, rank) for rank, output in enumerate(outputs)], outputs)
    shares = {job: first[1][job] | second[1][job] for job in first[0]}
    for rank, (found, _, extra) in enumerate((first, second)):
        check(one, found, shares, 2)
        close(extra["own data"], one[2]["own"] + [rank, 0, 0])
    assert first[2]["seed"] == second[2]["seed"]


def lowers(function, *arguments):
    module = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "stablehlo" in module
    return module


X, Y = sample("binomial", "logit", n=64, members=(2,))


def loglik(params, row):
    return -jax.nn.softplus((1 - 2 * row[1]) * (row[0] @ params))


CALLS = dict(
    lm=lambda X, **o: js.lm(X, Y[0], cov="HC1", **o).pvalue,
    glm=lambda X, **o: js.glm(X, Y[0], family="binomial", link="probit", **o).confint(),
    mlm=lambda X, **o: js.mlm(X, Y.T, **o).se,
    mle=lambda X, **o: js.mle(loglik, np.zeros(2), (X, Y[0]), **o).se,
    pca=lambda X, **o: js.pca(X, **o).loadings,
    lda=lambda X, **o: js.lda(X, Y[0], **o).posterior(X),
    qda=lambda X, **o: js.qda(X, Y[0], **o).posterior(X),
    quantreg=lambda X, **o: js.quantreg(X, Y[0], **o).se,
)


@pytest.mark.parametrize("name", CALLS)
def test_calls_lower_for_accelerators_under_jit_vmap_and_grad(name):
    call = CALLS[name]
    lowers(jax.vmap(call if name == "quantreg" else jax.grad(lambda X: call(X).sum())), np.stack([X, X]))
    with jax.enable_x64(False):
        assert "f64" not in lowers(call, X.astype(np.float32))


def test_every_block_kernel_lowers_for_accelerators(monkeypatch):
    """Each call stops at its first kernel that has not been seen, which is lowered and not compiled."""
    seen = set()

    class Lowered(Exception):
        pass

    def intercept(kernel, static, arrays, sharding):
        name = (static[0] if kernel is devices._on_each else kernel).__qualname__
        if name not in wanted:
            return backend.compile_kernel(kernel, static, arrays, sharding)
        lowers(partial(kernel, static), *arrays)
        seen.add(name)
        raise Lowered

    rng = np.random.default_rng(0)
    G, tall = rng.normal(size=(64, 1100)), rng.normal(size=(70_000, 8))
    fit, line, median = js.glm(X, Y[0], family="binomial"), js.lm(X, Y[0]), js.quantreg(X, G[:, 0])
    own = js.mle(loglik, np.zeros(2), (X, Y[0]))
    jobs = [
        ("_quick_kernel", lambda: js.glm(X, Y, family="binomial", dtype="float32")),
        ("_quick_kernel", lambda: js.glm(np.stack([X, X]), Y, family="negative_binomial")),
        ("_quick_kernel", lambda: js.bootstrap(fit, 20_000)),
        ("_careful_kernel", lambda: js.glm(X, np.tile(Y, (700, 1)), family="binomial", firth=True)),
        ("project", lambda: js.lm(X, Y)),
        ("_moments_kernel", lambda: js.bootstrap(line)),
        ("_likelihood_kernel", lambda: js.bootstrap(own)),
        ("_fit_in_band", lambda: js.bootstrap(median, 2100)),
        ("_fit_members", lambda: js.quantreg(X, np.tile(G.T, (2, 1)))),
        ("fit_bordered", lambda: js.screen(fit, G)),
        ("_project", lambda: js.screen(line, G)),
        ("fit_masked", lambda: js.stepwise(tall, tall[:, 0] > tall[::-1, 1], family="binomial")),
        ("_rows_kernel", lambda: js.lm(tall, tall[::-1, 0])),
        ("_scatter_kernel", lambda: js.pca(np.tile(tall, (2, 1)).reshape(-1, 20, 8))),
        ("_resampled_moments", lambda: js.bootstrap(js.pca(X))),
        ("_replicates_kernel", lambda: js.simulate(partial(jax.random.normal, shape=(9, 2)), lambda d: js.lm(*d.T))),
    ]
    monkeypatch.setattr(devices, "compile_kernel", intercept)
    for module in [module for name, module in sys.modules.items() if name.startswith("jaxstat.")]:
        if hasattr(module, "is_one_cpu"):
            monkeypatch.setattr(module, "is_one_cpu", lambda: False)
    for name, job in jobs:
        wanted = {name}
        with quietly(), pytest.raises(Lowered):
            job()
    assert len(seen) == 14


def test_an_array_on_a_device_gives_results_there():
    fit = js.glm(jnp.asarray(X), jnp.asarray(Y), family="binomial")
    for result in (fit.coef, fit[1].fitted, js.bootstrap(fit[0], 10, seed=0).se, js.pca(jnp.asarray(X)).variances):
        assert isinstance(result, jax.Array)
    close(fit.coef, js.glm(X, Y, family="binomial").coef)
