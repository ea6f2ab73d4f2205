import json
import pickle
import signal
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import close, quietly

import jaxstat as js
from jaxstat.simulation import checkpoints, simulate

BETA = np.array([1.0, 0.5, 0.0])


def linear(key, n=8, noise=1.0):
    first, second = jax.random.split(key)
    X = jax.random.normal(first, (n, 2))
    return X, BETA[0] + X @ BETA[1:] + noise * jax.random.normal(second, (n,))


def least_squares(data):
    return js.lm(*data)


def normal(key, mean=0.0, n=5):
    return mean + jax.random.normal(key, (n,))


def replicate_data(generate, seed, i, **setting):
    return jax.device_get(generate(jax.random.fold_in(jax.random.key(seed), i), **setting))


def test_exact_t_limits_cover_in_100_000_fits():
    study = js.simulate(linear, least_squares, 100_000, seed=1, truth=BETA)
    assert study.coef.shape == study.se.shape == (100_000, 3) and not study.status.any()
    error = np.sqrt(0.95 * 0.05 / 100_000)
    assert (abs(study.coverage - 0.95) < 3 * error).all() and abs(study.power[2] - 0.05) < 3 * error
    table = study.table()
    assert list(table.term) == ["Intercept", "x0", "x1"] and (abs(table.bias) < 3 * table.bias_mcse).all()
    close(table.coverage_mcse, error, 0.03)
    # A slope's variance is the mean of an inverse chi-squared on n - 2 degrees of freedom.
    assert (abs(table.rmse[1:] - 0.5) < 3 * table.rmse_mcse[1:]).all()
    close(study.model_se, study.empirical_se, 0.02)
    for i in (0, 99_999):
        fit = js.lm(*replicate_data(linear, 1, i))
        close([study.coef[i], study.se[i]], [fit.coef, fit.se])
    half = stats.t.ppf(0.9, 5) * study.se
    close(study.against(level=0.8).coverage, (abs(study.coef - BETA) <= half).mean(0))


def test_failures_are_counted_and_left_out_of_the_summaries():
    def generate(key):
        first, second = jax.random.split(key)
        x = jax.random.normal(first, (10,))
        return x, jax.random.bernoulli(second, jax.nn.sigmoid(2 * x))

    with pytest.warns(js.FitWarning, match="SEPARATED"):
        study = js.simulate(generate, lambda d: js.glm(*d, family="binomial"), 400, seed=0, truth=[0, 2])
    x, y = jax.vmap(lambda i: generate(jax.random.fold_in(jax.random.key(0), i)))(np.arange(400))
    low, high = (np.where(y == side, x, np.nan) for side in (False, True))
    overlap = (np.fmax.reduce(low, 1) > np.fmin.reduce(high, 1)) & (np.fmax.reduce(high, 1) > np.fmin.reduce(low, 1))
    assert ((study.status == js.Status.OK) == overlap).all() and 40 < (~overlap).sum() < 200
    row = study.table().iloc[1]
    assert (row.n_used, row.n_ok, row.n_separated) == (overlap.sum(), overlap.sum(), (~overlap).sum())
    close(row.bias, study.coef[overlap, 1].mean() - 2)
    close(row.coverage, (abs(study.coef[overlap, 1] - 2) <= stats.norm.ppf(0.975) * study.se[overlap, 1]).mean())


def test_a_grid_and_several_estimators_make_one_table(monkeypatch):
    compiled = []
    monkeypatch.setattr(simulate.Program, "run", _noting(simulate.Program.run, compiled))
    grid = dict(n=[5, 9], mean=np.array([0, 2.5]))
    methods = dict(mean=jnp.mean, again=lambda x: x.sum() / len(x), median=jnp.median)
    study = js.simulate(normal, methods, 3000, grid=grid, seed=3, truth=lambda mean: mean)
    assert len(set(compiled)) == 2 and study.coef.shape == (4, 3, 3000) and study.bias.shape == (4, 3)
    close(study.coef[:, 0], study.coef[:, 1])
    table = study.table()
    assert table[["n", "setting_mean", "method"]].iloc[-1].tolist() == [9, 2.5, "median"] and len(table) == 12
    means = table[table.method == "mean"]
    assert (abs(means.empirical_se - means.n**-0.5) < 3 * means.empirical_se_mcse).all()
    assert table.coverage.isna().all() and (abs(table.bias) < 3.5 * table.bias_mcse).all()
    alone = js.simulate(lambda key: normal(key, 2.5, 9), jnp.median, 500, seed=3)
    close(study.select("median", n=9, mean=2.5).coef[:500], alone.coef)
    assert str(pickle.loads(pickle.dumps(study))) == str(study)


def _noting(run, codes):
    return lambda program, *arguments: (codes.append(program.code), run(program, *arguments))


def test_pytrees_of_fits_and_numbers_and_models_of_different_sizes():
    def both(data):
        fit = js.lm(*data)
        return {"fit": fit, "rejects": fit.pvalue[1:] < 0.05, "sum": fit.contrast("x0 + x1")}

    methods = dict(both=both, short=lambda d: js.lm(d[0][:, :1], d[1]), whole=least_squares)
    study = js.simulate(linear, methods, 64, seed=2, truth={"both": {"fit": BETA, "rejects": [1, 0.05]}, "whole": BETA})
    whole, tree = study.select("whole"), study.select("both")
    assert tree.names == ["fit.Intercept", "fit.x0", "fit.x1", "rejects[0]", "rejects[1]", "sum.x0 + x1"]
    close(tree.coef[:, 5], whole.coef[:, 1:].sum(1))
    close(tree.mean[3:5], whole.power[1:])
    close(tree.bias[4], whole.power[2] - 0.05)
    assert len(study.table()) == 11 and study.select("short").coef.shape == (64, 2)
    close(
        js.simulate(linear, {"short": methods["short"], "whole": least_squares}, 64, truth=BETA).truth[0, :2], BETA[:2]
    )


def test_plain_numbers_that_are_not_finite_are_counted():
    with pytest.warns(js.FitWarning, match="INVALID"):
        study = js.simulate(normal, lambda x: jnp.log(x[:4]).reshape(2, 2), 1000, seed=0)
    assert study.coef.shape == (1000, 2, 2) and (study.n_used == np.isfinite(study.coef).sum(0)).all()
    assert study.table().n_invalid[0] == np.isnan(study.coef).any((1, 2)).sum()


def test_seeds_and_variables_that_change_between_calls():
    scale = np.ones(5)

    def run(seed):
        return js.simulate(normal, lambda x: x @ scale, 50, seed=seed)

    first = run(None)
    assert (run(first.seed).coef == first.coef).all() and (run(None).coef != first.coef).all()
    assert (run(jax.random.key(7)).coef == run(7).coef).all()
    scale = 2 * scale
    close(run(first.seed).coef, 2 * first.coef)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(generate=lambda key: np.random.default_rng().normal(size=5)), "does not use its key"),
        (dict(estimate=lambda x: np.percentile(x, 50)), "inside jax.jit"),
        (dict(estimate=lambda x: None), "must return"),
        (dict(estimate=lambda x: js.pca(jnp.c_[x, x**2])), "returns a PCA"),
        (dict(truth=[1, 2]), "truth has shape"),
        (dict(truth={"slope": 1}), "truth names 'slope'"),
        (dict(grid={"n": 5}), "must be a list"),
        (dict(reps=0), "reps"),
        (dict(reps=2 * 10**9, estimate=lambda x: jnp.outer(x, x)), "GiB"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(js.DataError, match=message):
        js.simulate(**{"generate": normal, "estimate": jnp.mean, "reps": 10, **change})


STUDY = """
    import os, signal, sys
    import jax, jax.numpy as jnp, numpy as np
    import jaxstat as js
    from jaxstat.simulation import checkpoints

    checkpoints.Checkpoint.is_due = True
    left, replace = [int(sys.argv[2])], os.replace

    def replace_or_die(*paths):
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    os.replace = replace_or_die
    study = js.simulate(
        lambda key, df: jax.random.t(key, df, (6,)),
        dict(mean=jnp.mean, range=lambda x: (x.min(), x.max())),
        1000,
        grid=dict(df=[3.0, 30.0]),
        checkpoint=sys.argv[1],
        seed=int(sys.argv[3]) if sys.argv[3:] else None,
    )
    np.save(sys.argv[1] + ".npy", study.coef)
"""


def test_a_study_killed_at_several_points_resumes_to_the_same_result(tmp_path):
    def run(name, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(STUDY), tmp_path / name, *map(str, arguments)]
        return subprocess.run(command).returncode

    progress = []
    for writes in (2, 7, 20):
        assert run("broken", writes) == -signal.SIGKILL
        with np.load(tmp_path / "broken") as archive:
            header = json.loads(archive["header"].item())
        progress.append(sum(header["done"]))
    assert progress[0] == 0 < progress[1] < 1000 < progress[2] < 2000
    assert run("broken", 0) == run("whole", 0, header["seed"]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "broken.npy"), np.load(tmp_path / "whole.npy"))
    assert not list(tmp_path.glob(".*"))


@pytest.fixture
def saved(tmp_path):
    """A finished study's file, and a function that runs it again with some changes."""
    arguments = dict(generate=normal, estimate=jnp.mean, reps=64, grid={"mean": [0.0, 1.0]}, seed=5, truth=0.0)
    path = tmp_path / "study.npz"

    def run(**change):
        return js.simulate(**{**arguments, **change}, checkpoint=path)

    return path, run, run()


def test_a_finished_study_is_read_and_not_run_again(saved, monkeypatch):
    _, run, first = saved
    monkeypatch.delattr(simulate.Program, "run")
    again = run(seed=None, estimate=lambda renamed: jnp.mean(renamed))
    assert again.seed == 5 and again.table().equals(first.table())


@pytest.mark.parametrize("other_release", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(seed=6), "seed"),
        (dict(reps=65), "reps"),
        (dict(grid={"mean": [0.0, 2.0]}), "settings"),
        (dict(level=0.9), "level"),
        (dict(estimate=jnp.median), "code"),
        (dict(generate=lambda key, mean: normal(key, mean) + 0.001), "code"),
    ],
)
def test_another_studys_checkpoint_is_refused_and_kept(saved, monkeypatch, change, cause, other_release):
    path, run, _ = saved
    before = path.read_bytes()
    if other_release:
        monkeypatch.setattr(simulate, "environment", lambda: "another")
    with pytest.raises(js.DataError, match=f"{path.name}.* another study.*{cause}"):
        run(**change)
    assert path.read_bytes() == before


def test_a_rare_change_of_code_is_seen_under_another_budget(tmp_path):
    def run(rare):
        return js.simulate(
            linear, lambda d: jnp.where(d[1][0] > 99, rare, js.lm(*d).coef), 8, checkpoint=tmp_path / "a"
        )

    first = run(1.0)
    js.set_memory_budget(2**24)
    try:
        assert (run(1.0).coef == first.coef).all()
        with pytest.raises(js.DataError, match="code"):
            run(2.0)
    finally:
        js.set_memory_budget(None)


def test_a_damaged_checkpoint_is_refused_and_kept(saved, monkeypatch):
    path, run, first = saved
    whole = path.read_bytes()
    value = whole.index(first.coef[1, 3].tobytes())
    flipped = whole[:value] + bytes([whole[value] ^ 1]) + whole[value + 1 :]
    for content in (b"", b"notes", whole[: len(whole) // 2], whole[:-30], flipped, pickle.dumps(1)):
        path.write_bytes(content)
        with pytest.raises(js.DataError, match=f"{path.name}.* damaged"):
            run()
        assert path.read_bytes() == content
    path.write_bytes(whole)
    monkeypatch.setattr(checkpoints, "VERSION", 0)
    with pytest.raises(js.DataError, match="newer"):
        run()


def test_a_file_of_format_1_resumes(tmp_path):
    """Written from the manual's description, as another release with another trace of the code would."""
    means = np.array([replicate_data(normal, 4, i).mean() for i in range(10)])[:, None]
    study = dict(reps=40, settings=[{}], methods=["estimate"], terms=[[["statistic"]]], level=0.95, truth=["nan"])
    header = dict(format="jaxstat-simulation", version=1, seed=4, key=[0, 4], study=study, done=[10])
    arrays = dict(coef_0_0=means, se_0_0=means * np.nan, df_0_0=means + np.inf, status_0_0=np.zeros(10, np.int32))
    np.savez(tmp_path / "old.npz", header=json.dumps(header | dict(code=["?"], environment="?")), **arrays)
    with quietly():
        resumed = js.simulate(normal, jnp.mean, 40, checkpoint=tmp_path / "old.npz")
    close(resumed.coef, js.simulate(normal, jnp.mean, 40, seed=4).coef, 1e-14, 1e-15)
