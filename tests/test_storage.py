import copy
import dataclasses
import enum
import gzip
import json
import os
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from pathlib import Path
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pandas as pd
import pytest
from stored import cases
from stored.cases import CASES, FUNCTIONS, ROWS, D, X, Y
from stored.members import REFUSED, differences, new_rows, observe
from support import close

import jaxstat as js
from jaxstat.data import kept
from jaxstat.results.base import Result
from jaxstat.storage import kinds
from jaxstat.storage.bytecode import is_well_formed
from jaxstat.storage.state import Purpose, Reader, Writer
from jaxstat.storage.tables import all_kinds, is_result

pytestmark = pytest.mark.filterwarnings("ignore:the data are separated", "ignore:aliased with earlier")

TESTS = Path(__file__).parent
OLD, VERSION_1 = TESTS / "stored" / "pickles", TESTS / "stored" / "version1"
LAMBDAS = {
    "lm_lambda": {"size": lambda values: np.abs(values) + 1},
    "mle_lambda": {"loglik": lambda mean, y: -jnp.square(y - mean) / 2},
}
BY_ROW = [
    "fitted",
    "residuals",
    "leverage",
    "cooks_distance",
    "influence",
    "marginal_effects",
    "freq",
    "row_loss",
    "folds",
    "scores",
    "labels",
]
FROM_FUNCTIONS = [*BY_ROW, "predict", "interval", "posterior"]


@cache
def fresh(name):
    return CASES[name]()


@cache
def members_of(name):
    return observe(fresh(name), new_rows(name))


def functions_of(name):
    return LAMBDAS.get(name, FUNCTIONS)


def recorded(folder, name):
    return json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))


def changed(result, name, expected, tolerance=1e-9):
    """The members that differ, each with what it gives now."""
    found = differences(observe(result, new_rows(name)), expected, 1e-4 if name == "lm_single" else tolerance)
    return {re.split("[/:]", path)[1]: pair[0] for path, pair in found.items()}


def printed(result):
    return re.sub(" at 0x[0-9a-f]+", "", str(result))


def refused_only(found, allowed):
    return {name: value for name, value in found.items() if not (value == REFUSED and name in allowed)} == {}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.jaxstat"


@pytest.fixture
def stored(path):
    def round_trip(result, data=True, **functions):
        js.save(result, path, data=data)
        return js.load(path, functions=functions)

    return round_trip


def run(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables).stdout


def rewrite(path, edit):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(entries["result.json"])
    edit(document, entries)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"result.json": json.dumps(document)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize("name", CASES)
def test_every_result_survives_a_file_a_pickle_and_a_copy(name, stored, path):
    result = fresh(name)
    loaded = stored(result, **functions_of(name))
    assert type(loaded) is type(result) and changed(loaded, name, members_of(name)) == {}
    assert not re.search(rb"jaxstat\.|formulaic|pickle", path.read_bytes())

    pickled = pickle.dumps(result, 2)
    named = {argument for step, argument, _ in pickletools.genops(pickled) if step.name == "GLOBAL"}
    assert {name for name in named if not name.startswith(("numpy", "_codecs", "__builtin__"))} == {
        "jaxstat.storage restore"
    }
    assert not re.search(rb"jaxstat\.(?!storage)|formulaic|pandas", pickled)
    assert changed(pickle.loads(pickled), name, members_of(name)) == {}
    for twin in (pickle.loads(pickled), copy.copy(result), copy.deepcopy(result)):
        assert type(twin) is type(result) and printed(twin) == printed(result)


@pytest.mark.parametrize("name", CASES)
def test_without_rows_all_else_works_and_no_row_is_in_the_file(name, stored, path):
    loaded = stored(fresh(name), data=False, **functions_of(name))
    content = path.read_bytes()
    with np.load(path) as archive:
        arrays = [archive[entry] for entry in archive.files if entry != "result.json"]
    assert not any({ROWS, ROWS - 1, ROWS - 3, 944} & set(array.shape) for array in arrays) or name == "tree"
    # A spline's outer knots are values of the data.
    for value in D[["x", "z", "y", "u", "w"]].to_numpy().ravel() if name not in ("lm_splines", "lm_values") else ():
        assert value.tobytes() not in content and repr(float(value)).encode() not in content
    assert b'"b28"' not in content

    # Where several directions separate the rows, a prediction's limit depends on them.
    allowed = FROM_FUNCTIONS if name == "logit_separated" else BY_ROW
    assert refused_only(changed(loaded, name, members_of(name)), allowed)
    assert printed(stored(loaded, **functions_of(name))) == printed(copy.deepcopy(loaded)) == printed(fresh(name))


def test_what_needs_rows_says_so(stored):
    fit, likelihood = stored(fresh("lm"), False), stored(fresh("mle"), False, loglik=cases.normal)
    folds, clusters, draws = (stored(fresh(name), False) for name in ("folds", "kmeans", "pairs"))
    for call in (
        lambda: fit.fitted,
        lambda: fit.predict(),
        lambda: fit.confint(method="profile"),
        lambda: js.bootstrap(fit, 10),
        lambda: js.cross_validate(fit),
        lambda: js.anova(fit),
        lambda: js.compare(js.lm("y ~ x", D), fit),
        lambda: js.screen(fit, D[["u"]]),
        lambda: js.plot.diagnostics(fit),
        lambda: jax.jit(lambda fit: fit.residuals())(fit),
        lambda: likelihood.influence(),
        lambda: js.bootstrap(likelihood, 10),
        lambda: js.bootstrap(stored(fresh("stepwise"), False), 10),
        lambda: js.plot.subsets(stored(fresh("subsets"), False)),
        lambda: stored(fresh("lda"), False).posterior(),
        lambda: stored(fresh("lm_groups"), False)[0].residuals(),
        lambda: js.screen(stored(fresh("lm_groups"), False), D[["u"]]),
        lambda: folds.row_loss,
        lambda: clusters.labels,
        lambda: draws.freq(0),
    ):
        with pytest.raises(js.DataError, match="data=False"):
            call()


def test_members_of_a_batch_without_rows_keep_their_totals(stored):
    on_device = js.lm(jnp.asarray(X), jnp.asarray(cases.RESPONSES), cov="HC3")
    clustered = js.glm("count ~ x", D.assign(g=D.g.where(D.index > 1)), family="poisson", by="g", cluster="firm")
    classes = js.lda(cases.TABLES, cases.CODES)
    exact = js.lm(X, np.stack([Y, X @ [1.0, 2.0]]))
    for batch in (on_device, clustered, exact, fresh("quantiles"), classes):
        loaded = stored(batch, False)
        assert str(loaded) == str(batch) and str(loaded[1]) == str(batch[1]) == str(loaded[[1, 0]][0])
    several = js.mlm(jnp.asarray(X), jnp.asarray(cases.RESPONSES.T))
    for fit in (several, fresh("mlm_batch")):
        loaded = stored(fit, False)
        assert str(loaded) == str(fit) and str(loaded.response(1)) == str(fit.response(1))


def test_unread_columns_are_never_stored(path):
    frame = D.assign(secret=np.resize(["never read", "nor this"], ROWS), hidden=np.pi + np.arange(ROWS))
    fits = [js.lm("y ~ x", frame), js.mle(cases.normal, {"line": np.zeros(2), "sd": 1.0}, frame)]
    columns = {name: frame[name].to_numpy() for name in ("x", "hidden")}  # noqa: F841
    js.save(js.lm("y ~ I(x - columns['x'][0])", frame), path)
    assert frame.hidden.to_numpy().tobytes() not in path.read_bytes()
    js.bootstrap(fits[0], 5, seed=0, strata="secret")
    for fit in fits:
        js.save(fit, path)
        for content in (path.read_bytes(), pickle.dumps(fit)):
            assert b"never read" not in content and frame.hidden.to_numpy().tobytes() not in content


@pytest.mark.parametrize(
    "name", ["lm_values", "family_fit", "family_extra", "mle_clustered", "mle_tuple", "bayes_rule"]
)
def test_without_its_functions_a_result_keeps_its_numbers(name, stored):
    loaded = stored(fresh(name))
    found = changed(loaded, name, members_of(name))
    assert found and refused_only(found, FROM_FUNCTIONS)
    # It can be stored again, and be given them later.
    assert changed(stored(pickle.loads(pickle.dumps(loaded)), **FUNCTIONS), name, members_of(name)) == {}


def test_a_function_is_asked_for_and_taken_by_role_or_by_name(stored):
    fit = fresh("family_fit")
    with pytest.raises(js.DataError, match=r"functions=\{'mean': ...\}\), or name it 'rate'"):
        stored(fit).predict(D)
    with pytest.raises(js.DataError, match=r"functions=\{'loglik'"):
        stored(fresh("mle")).influence()
    with pytest.raises(js.DataError, match=r"functions=\{'halved'"):
        stored(fresh("lm_values")).predict(D)
    with pytest.raises(js.DataError, match="'loglik' or 'poisson'"):
        stored(fit, logik=cases.poisson)
    close(stored(fit, mean=jnp.exp).predict(D), fit.fitted)
    close(stored(fit, False, rate=cases.rate).predict(D), fit.fitted)

    def centred_at(mean):
        def density(row):
            return -((row - mean) ** 2).sum()

        return density

    with pytest.raises(js.DataError, match=r"log_densities\[0\]"):
        stored(js.bayes_rule([centred_at(0), centred_at(1)]), density=centred_at(0))


def test_another_function_is_refused(stored):
    for name, data, functions in (
        ("family_fit", True, {"loglik": lambda eta, y: y * eta - 1.001 * jnp.exp(eta)}),
        ("family_fit", False, {"loglik": lambda eta, y: y * eta - 1.001 * jnp.exp(eta)}),
        ("family_fit", False, {"mean": jax.nn.softplus}),
        ("family_extra", True, {"loglik": cases.poisson}),
        ("mle", True, {"loglik": lambda params, row: 1.001 * cases.normal(params, row)}),
        ("mle", True, {"loglik": cases.by_moments}),
    ):
        with pytest.raises(js.DataError, match="does not reproduce"):
            stored(fresh(name), data, **functions)
    with pytest.raises(js.DataError, match="no longer gives the values"):
        stored(fresh("lm_values"), halved=lambda values: values / 3).predict(D)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Parameters:
    mean: float
    spread: dict
    power: int = dataclasses.field(default=2, metadata={"static": True})


def test_any_pytree_of_parameters(stored):
    def loglik(params, y):
        log_sd = params.spread["log"][0]
        return -log_sd - ((y - params.mean) / jnp.exp(log_sd)) ** params.power / 2

    init = Parameters(0.0, {"log": (0.0,), "none": None})
    fit = js.mle(loglik, init, Y, optimizer=optax.sgd(0.1))
    bare, whole = stored(fit), stored(fit, loglik=loglik, init=init)
    assert bare.params.spread == fit.params.spread and whole.params == fit.params
    assert pickle.loads(pickle.dumps(fit)).params == fit.params
    close(bare.delta(lambda params: params.mean * 2).se, 2 * fit.se[:1])
    with pytest.raises(js.DataError, match="'init'"):
        stored(fit, loglik=loglik)


def test_a_likelihood_that_closed_over_a_tracer(stored):
    def scaled(sd):
        return lambda mean, y: -(((y - mean) / sd) ** 2) / 2

    fit = jax.jit(lambda sd: js.mle(scaled(sd), 0.0, Y))(2.0)
    assert str(stored(fit)) == str(copy.deepcopy(fit)) == str(stored(fit, loglik=scaled(2.0))) == str(fit)
    with pytest.raises(js.DataError, match="does not reproduce"):
        stored(fit, loglik=scaled(3.0))


def test_loading_imports_and_runs_nothing_that_the_file_names(path, tmp_path, monkeypatch):
    (tmp_path / "own_units.py").write_text("def decades(years):\n    return years / 10\n")
    monkeypatch.syspath_prepend(tmp_path)
    import own_units  # noqa: F401

    fit = js.lm("y ~ own_units.decades(x)", D)
    js.save(fit, path)
    monkeypatch.delitem(sys.modules, "own_units")
    loaded = js.load(path)
    assert str(loaded) == str(fit) and "own_units" not in sys.modules
    close(loaded.predict(D), fit.fitted)
    assert "own_units" in sys.modules


class Arm(enum.Enum):
    CONTROL, TREATED = "c", "t"


LABELS = [
    *(None, True, 2**70, -0.0, np.nan, -np.inf, "\udc80é", b"\0\xff", 1 + 2j, Decimal("1.10"), (1, ("a", None)), [1]),
    *(np.float32(0.1), np.uint64(2**63), np.bool_(True), np.str_("a"), np.datetime64("2020-01", "M"), frozenset({1})),
    *(np.timedelta64("NaT", "s"), date(2020, 2, 29), time(1, 2, tzinfo=UTC), timedelta(-1, 1, 1), {"kind": 1}),
    datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    datetime(2020, 1, 1, tzinfo=timezone(timedelta(hours=5.5))),
    *(pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Asia/Tokyo"), pd.Timestamp("2020-01-01", tz="UTC")),
    *(pd.Timedelta(1), pd.Period("2020Q3"), pd.Interval(0, 1.5, "left"), pd.NA, pd.NaT),
    *(pd.cut([1, 5, np.nan], [0, 2, 9]), pd.Categorical([(1, 2), (3, 4)]), pd.Categorical(D.day[:2])),
    *(pd.Categorical(["b", "a"], ["b", "a", "c"], ordered=True), pd.Categorical(pd.array([1, None], "Int64"))),
    pd.Series([1.5, 2.5], ["a", "b"], name="rates"),
]


@pytest.mark.parametrize("label", LABELS, ids=lambda label: type(label).__name__)
def test_a_label_keeps_its_type(label):
    writer = Writer(Purpose.FILE)
    node = json.loads(json.dumps(writer.write(label, "label"), allow_nan=False))
    found = Reader(writer.arrays, []).read(node)
    assert type(found) is type(label) and repr(found) == repr(label)


def test_groups_and_classes_keep_their_labels(stored):
    days = pd.to_datetime(["2020-03-01", "2020-07-01"]).tz_localize("Europe/Paris")
    for labels in (days, pd.Series([(1, "a"), (2, "b")]), list(Arm), pd.cut([0, 1], 2)):
        frame = D.assign(arm=pd.Series(labels).iloc[np.arange(ROWS) % 2].set_axis(D.index))
        for fit in (js.lm("y ~ x", frame, by="arm"), js.lm("y ~ x + C(arm)", frame), js.lda("arm ~ x", frame)):
            loaded = stored(fit, False, Arm=Arm)
            assert str(loaded) == str(fit) and list(loaded.predict(frame)) == list(fit.predict(frame))
            assert getattr(loaded, "groups", None) == getattr(fit, "groups", None)
            assert str(stored(fit)) == str(fit)


def test_a_grid_of_functions_and_objects(stored):
    grid = {"draw": [jax.random.normal, lambda key: jax.random.normal(key)], "note": [threading.Lock()]}
    study = js.simulate(lambda key, draw, note: draw(key), lambda value: value, 4, grid=grid, seed=0)
    assert str(stored(study)) == str(copy.deepcopy(study)) == str(study)
    close(stored(study, normal=jax.random.normal).select(draw=jax.random.normal).coef, study.coef[0])


def test_arrays_are_stored_once_and_streamed(path):
    rng = np.random.default_rng(0)
    design, responses = rng.normal(size=(40, 20)), rng.normal(size=(500, 40))
    js.save(js.lm(design, responses), path)
    # The members share one root of 21 * 21 numbers.
    assert path.stat().st_size < responses.nbytes + 500 * 8 * 60

    table = rng.normal(size=(3_000_000, 4))[:, :3]
    components = js.pca(table)
    tracemalloc.start()
    js.save(components, path)
    writing = tracemalloc.get_traced_memory()[1]
    loaded = js.load(path)
    reading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert writing < 0.6 * table.nbytes and reading < 1.1 * table.nbytes
    close(loaded.scores[-3:], components.scores[-3:])


@pytest.mark.parametrize("analyse", [lambda table: js.lm(table, Y), js.pca])
def test_a_large_input_that_has_changed_is_not_stored(analyse, path, monkeypatch):
    monkeypatch.setattr(kept, "COPY_MAX_BYTES", 100)
    table = X.copy()
    result = analyse(table)
    by_row = "fitted" if isinstance(result, js.Fit) else "scores"
    shallow, deep = copy.copy(result), copy.deepcopy(result)
    table[3, 1] += 1
    for store in (
        lambda: js.save(result, path),
        lambda: js.save(result, path, data=False),
        lambda: pickle.dumps(result),
    ):
        with pytest.raises(js.DataError, match="changed after the fit"):
            store()
    assert not list(path.parent.iterdir())
    close(getattr(deep, by_row), getattr(analyse(X), by_row))
    for twin in (shallow, copy.deepcopy(result)):
        with pytest.raises(js.DataError, match="changed after the fit"):
            getattr(twin, by_row)


def test_copies_need_nothing_that_a_pickle_would(path):
    lock = threading.Lock()
    fit = js.glm("count ~ x", D, family=js.Family(lambda eta, y: lock and cases.poisson(eta, y), mean=jnp.exp))
    close(copy.deepcopy(fit).predict(D), fit.fitted)

    def inside(y):
        fit = js.lm(X, y)
        with pytest.raises(js.DataError, match="traced"):
            js.save(fit, path)
        return copy.deepcopy(copy.copy(fit)).coef, copy.deepcopy(fit.test())

    assert jax.eval_shape(inside, Y)[0].shape == (3,)


def test_a_failed_write_leaves_the_old_file_and_no_other(path, monkeypatch):
    js.save(fresh("lm"), path)
    path.chmod(0o600)
    js.save(fresh("tree"), path)
    before = path.read_bytes()

    def fail(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="full"):
        js.save(fresh("lm"), path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_damaged_or_foreign_file_is_a_data_error(path, tmp_path):
    js.save(fresh("region"), path)
    whole, summary = path.read_bytes(), str(fresh("region"))
    np.savez(tmp_path / "other.npz", a=X)
    foreign = [b"notes", pickle.dumps(fresh("region")), (tmp_path / "other.npz").read_bytes()]
    for content in (*foreign, *(whole[:length] for length in range(0, len(whole), 97))):
        path.write_bytes(content)
        with pytest.raises(js.DataError, match="damaged"):
            js.load(path)
    for position in range(0, len(whole), 3):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x15]) + whole[position + 1 :])
        try:
            # An entry's time, say, does not matter.
            assert str(js.load(path)) == summary
        except js.DataError:
            continue


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document, _: document.update(version=2), "version 2, which needs a newer jaxstat"),
        (lambda document, _: document.update(format="other"), "damaged"),
        (lambda document, _: document.update(result=[1]), "damaged"),
        (lambda document, _: document["result"].update(kind="os.system"), "damaged"),
        (lambda document, _: document["result"].pop("solution"), "damaged"),
        (lambda _, entries: entries.pop("solution.coef.npy"), "damaged"),
        (lambda _, entries: entries.update({"solution.coef.npy": pickle.dumps(1)}), "damaged"),
    ],
)
def test_an_altered_file_is_a_data_error(edit, message, path):
    js.save(fresh("lm"), path)
    rewrite(path, edit)
    with pytest.raises(js.DataError, match=message):
        js.load(path)


def test_bad_arguments(path):
    for call, message in (
        (lambda: js.save(path, fresh("lm")), "result and then a path"),
        (lambda: js.save(js.anova(fresh("lm")), path), "pandas"),
        (lambda: js.save(fresh("lm"), path.parent), "folder"),
        (lambda: js.save(fresh("lm"), path, data=D), "True or False"),
        (lambda: js.load(path, functions=cases.normal), "dict"),
    ):
        with pytest.raises(js.DataError, match=message):
            call()
    with pytest.raises(FileNotFoundError):
        js.load(path)


def test_the_tables_have_every_field_and_every_result():
    tabled = {kind.cls for kind in all_kinds()}
    for record in kinds.RECORDS:
        cls = record.cls
        if not issubclass(cls, Result):
            fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
            assert set(record.attributes) == set(fields), cls

    def descendants(cls):
        return [cls, *(other for child in cls.__subclasses__() for other in descendants(child))]

    public = [value for value in map(vars(js).get, js.__all__) if isinstance(value, type)]
    public = [cls for cls in public if not issubclass(cls, (Exception, enum.Enum)) and cls not in (js.Fit, js.Rule)]
    results = {*public, *(cls for cls in descendants(Result) if not cls.__subclasses__())}
    assert results <= tabled and results <= {type(fresh(name)) for name in CASES}
    assert all(is_result(fresh(name)) for name in CASES)


def test_the_manual_has_every_kind_and_field():
    manual = (TESTS.parent / "docs" / "storage.md").read_text("utf-8")
    lines = {name: line for line in manual.splitlines() for name in re.findall(r"`(\w+)`", line[1:].partition("|")[0])}
    assert {kind.name for kind in all_kinds()} <= lines.keys()

    def check(node):
        assert "kind" not in node or all(f"`{field}`" in lines[node["kind"]] for field in node.keys() - {"kind"}), node

    for file in VERSION_1.glob("*.jaxstat"):
        with zipfile.ZipFile(file) as archive:
            json.loads(archive.read("result.json"), object_hook=check)


@pytest.mark.parametrize("name", CASES)
def test_files_of_version_1_open(name):
    loaded = js.load(VERSION_1 / f"{name}.jaxstat", functions=functions_of(name))
    assert changed(loaded, name, recorded(VERSION_1, name), 1e-6).keys() <= {"summary"}


# Answers that have been mended since these pickles were made.
CLUSTERED_TESTS = ("pvalue", "confint", "test", "f_test", "region", "interval", "contrast", "table")
MENDED = {"lm_clustered": CLUSTERED_TESTS, "mle_clustered": CLUSTERED_TESTS}


@pytest.mark.parametrize("name", CASES)
def test_old_pickles_open_whole(name, stored):
    result, expected = pickle.loads((OLD / f"{name}.pickle").read_bytes()), recorded(OLD, name)
    found = changed(result, name, expected, 1e-6)
    if name in LAMBDAS:
        assert found and refused_only(found, FROM_FUNCTIONS)
        result = stored(result, **LAMBDAS[name])
        found = changed(result, name, expected, 1e-6)
    assert found.keys() <= {"summary", *MENDED.get(name, ())}
    assert name not in MENDED or np.allclose(result.pvalue, fresh(name).pvalue)
    assert "summary" not in expected or str(result).split("\n")[0] == expected["summary"].split("\n")[0]
    assert type(result) is type(fresh(name))


RESHAPED = """
import dataclasses, pickle, sys, types
from collections import namedtuple
from jaxstat.storage.old_paths import CALL, STATE, TUPLE, Old, serve

def old_module(name):
    module = sys.modules[name] = types.ModuleType(name)
    module.Pair = namedtuple("Pair", "first second", module=name)
    module.Box = type("Box", (), {"__module__": name})
    module.Whole = type("Whole", (), {"__module__": name, "__reduce__": lambda self: (module.Whole, self.parts)})
    box, whole = module.Box(), module.Whole()
    box.content, whole.parts = 3, (module.Pair(1, 2), box)
    return pickle.dumps(whole)

class New:
    def __init__(self, total):
        self.total = total

def convert(pair, box):
    pair = names["Pair"].named(pair) if isinstance(pair, tuple) else vars(pair)
    return New(100 * pair["first"] + 10 * pair["second"] + box.content)

names = {"Pair": Old(TUPLE, "first second"), "Box": Old(STATE, "content"), "Whole": Old(CALL, "pair box", convert)}
sys.modules["old"] = types.ModuleType("old")
pickles = {name: old_module(name) for name in ("old.gone", "old.reordered", "old.grown", "old.swapped")}
del sys.modules["old"], sys.modules["old.gone"]
sys.modules["old.reordered"].Pair = namedtuple("Pair", "second extra first", defaults=[0])
sys.modules["old.grown"].Pair = namedtuple("Pair", "a b c")
del sys.modules["old.grown"].Box
sys.modules["old.swapped"].Pair = dataclasses.make_dataclass("Pair", ["a", "b"])
sys.modules["old.swapped"].Box = namedtuple("Box", "content", defaults=[0])
serve(dict.fromkeys(pickles, names))
print(*(pickle.loads(content).total for content in pickles.values()))
"""

FIRST_PICKLE = """
import pickle, sys
for file in sys.argv[1:]:
    print(pickle.load(open(file, "rb")).coef[1], "formulaic" in sys.modules)
"""


def test_old_paths_are_served_whatever_became_of_their_classes():
    assert run(RESHAPED).split() == ["123"] * 4


def test_pickles_open_in_a_process_that_has_imported_nothing(tmp_path):
    rate = np.array(2.0)
    fit = js.glm("count ~ x", D, family=js.Family(lambda eta, y: y * eta - rate * jnp.exp(eta), mean=jnp.exp))
    (tmp_path / "fit").write_bytes(pickle.dumps(fit))
    lines = run(FIRST_PICKLE, OLD / "lm_arrays.pickle", OLD / "lm_factors.pickle", tmp_path / "fit").splitlines()
    expected = [recorded(OLD, "lm_arrays")["coef"][1], recorded(OLD, "lm_factors")["coef"][1], fit.coef[1]]
    close([float(line.split()[0]) for line in lines], expected)
    assert lines[0].split()[1] == "False"
    rate = np.array(3.0)
    with pytest.raises(pickle.PicklingError, match="changed since the fit"):
        pickle.dumps(fit)


def test_a_derivative_rule_that_has_changed_is_not_pickled():
    slope = np.array(1.0)
    exp = jax.custom_jvp(lambda eta: jnp.exp(eta))
    exp.defjvp(lambda at, change: (jnp.exp(at[0]), slope * jnp.exp(at[0]) * change[0]))
    fit = js.glm("count ~ x", D, family=js.Family(lambda eta, y: y * eta - exp(eta)))
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)
    slope += 1
    with pytest.raises(pickle.PicklingError, match="changed since the fit"):
        pickle.dumps(fit)


def test_a_pickled_lambda_of_another_python_is_left_out(monkeypatch):
    fit = fresh("mle_lambda")
    with monkeypatch.context() as patch:
        patch.setattr(sys.implementation, "cache_tag", "cpython-30")
        content = pickle.dumps(fit)
    assert str(pickle.loads(content)) == str(fit)
    with pytest.raises(js.DataError, match="another version of Python"):
        pickle.loads(content).influence()


def test_an_old_pickles_functions_run_if_this_python_compiled_them():
    for function in (lambda: 0, lambda eta, y: y * eta - np.exp(eta), is_well_formed):
        assert is_well_formed(function.__code__.co_code)
    square_in_3_11 = bytes.fromhex("97007c0064017a0800005300")
    assert not is_well_formed(square_in_3_11)


def test_an_old_checkpoint_resumes(tmp_path):
    checkpoint = shutil.copy(OLD / "checkpoint.npz", tmp_path)
    study = js.simulate(cases.generate, jnp.mean, 16, truth=0, checkpoint=checkpoint)
    assert study.seed == 14
    close(study.coef, recorded(OLD, "simulation")["coef"])


FIRST_ANALYSIS = """
import sys, jax, matplotlib
matplotlib.use("Agg")
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
import jaxstat as js
if sys.argv[1:]:
    jax.numpy.ones(1).block_until_ready()
    js.enable_cache(sys.argv[1])
    events.clear()
d = js.datasets.election()
for formula in ("vote ~ age", "vote ~ age * income + C(education)"):
    fit = js.glm(formula, d, family="binomial")
    str(fit), fit.confint(), fit.predict(d[:5]), fit.interval(d[:5]), js.plot.diagnostics(fit)
print(*(sum(event.endswith(end) for event in events) for end in ("backend_compile_duration", "cache_hits")))
"""


def test_a_first_analysis_compiles_three_times_and_the_disk_cache_is_opt_in(tmp_path):
    assert run(FIRST_ANALYSIS, HOME=str(tmp_path), MPLCONFIGDIR=matplotlib.get_cachedir()).split() == ["3", "0"]
    assert not list(tmp_path.rglob("jax*"))
    first, second = (int(run(FIRST_ANALYSIS, tmp_path / "cache").split()[1]) for _ in range(2))
    assert first < second == 3
