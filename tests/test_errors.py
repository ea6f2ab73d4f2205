import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxstat as js

x, y = np.arange(6.0), np.array([1.0, 3, 2, 5, 4, 6])
X = np.c_[x, x**2]
d = pd.DataFrame(dict(dose=x, count=y, site=list("aabbcc"), w=[1, 1, -2, 1, 1, 1], ratio=[*x[:5], np.inf], gone=np.nan))


def poisson(*args, **options):
    return js.glm(*args, family="poisson", **options)


BAD_CALLS = {
    "no column 'doze'; did you mean 'dose'": lambda: js.lm("count ~ doze", d),
    "no column 'wt'": lambda: js.lm("count ~ dose", d, weights="wt"),
    "no column 'absent'": lambda: js.lm("count ~ log(absent)", d),
    "weights 'w' must be zero or more, not negative, but is -2 in row 2": lambda: js.lm("count ~ dose", d, weights="w"),
    "freq must be zero or more": lambda: js.lm(X, y, freq=-x),
    "'ratio' is infinite in row 5": lambda: js.lm("count ~ ratio", d),
    "^'ratio' is infinite": lambda: js.lm("count ~ center(ratio)", d),
    r"'log\(dose\)' is infinite in row 0": lambda: js.lm("count ~ log(dose)", d),
    "response 'ratio' must be finite": lambda: js.lm("ratio ~ dose", d),
    "'x1' is infinite": lambda: js.lm(np.c_[x, d.ratio], y),
    "offset 'ratio' must be finite": lambda: poisson("count ~ dose", d, offset="ratio"),
    "'count' must be between 0 and 1": lambda: js.glm("count ~ dose", d, family="binomial"),
    "is 5 in row 3": lambda: js.glm(X, y, family="binomial", trials=4),
    "is 1 in row 0": lambda: js.glm(X, y, family="binomial", trials=x * 9),
    "'y' must be zero or more for the poisson": lambda: poisson(X, y - 2),
    "'dose' must be positive": lambda: js.glm("dose ~ count", d, family="gamma"),
    "'site' must have two values": lambda: js.glm("site ~ dose", d, family="binomial"),
    "'site' must be numeric": lambda: js.lm(d[["dose", "site"]], y),
    "no rows to fit$": lambda: js.lm("count ~ dose", d[:0]),
    "there are no rows": lambda: js.lm(X[:0], y[:0]),
    "'gone' is missing in every row": lambda: js.lm("count ~ gone", d),
    "no rows to fit: 'gone'": lambda: js.lm("count ~ gone + site", d),
    "weights is zero in every": lambda: js.lm(X, y, weights=0),
    r"y has shape \(5,\).*6 rows": lambda: js.lm(X, y[:5]),
    r"y.ravel\(\)": lambda: js.lm(X, y[:, None]),
    "transpose it, y.T": lambda: js.lm(X, np.c_[y, y, y]),
    "X needs a row for each": lambda: js.lm(X.T, y),
    r"weights has shape \(2,\)": lambda: js.lm("count ~ dose", d, weights=[1, 2]),
    "batch sizes differ: y has 2, weights has 3": lambda: js.lm(X, [y, y], weights=[y, y, y]),
    "'b' has 2 rows": lambda: js.lm("a ~ b", dict(a=[1, 2, 3], b=[1, 2])),
    "y and the frame have different pandas indexes": lambda: js.lm(d[["dose"]], d["count"][::-1]),
    "weights and y have different pandas indexes": lambda: js.lm(X, d["count"], weights=d.dose[::-1]),
    "y and X have different pandas indexes": lambda: js.lm(d.dose, d["count"][::-1]),
    "'b' and 'a' have different": lambda: js.lm("a ~ b", dict(a=d.dose, b=d["count"][::-1])),
    "more than one column named 'dose'": lambda: js.lm("count ~ dose", pd.concat([d, d.dose], axis=1)),
    "family='normal' is not known": lambda: js.glm(X, y, family="normal"),
    "link='cube'": lambda: poisson(X, y, link="cube"),
    "cov='robust'": lambda: js.lm(X, y, cov="robust"),
    "trials= is for the binomial": lambda: poisson(X, y, trials=9),
    "firth=True is for": lambda: js.glm(X, y, family="gamma", firth=True),
    "intercept= is for arrays": lambda: js.lm("count ~ dose", d, intercept=False),
    "start has shape": lambda: poisson(X, y, start=[0, 0]),
    "tol must": lambda: poisson(X, y, tol=0),
    "max_iter must": lambda: poisson(X, y, max_iter=0.5),
    "dtype must": lambda: js.lm(X, y, dtype="int8"),
    "weights='w' names a column": lambda: js.lm(X, y, weights="w"),
    "give the response once": lambda: js.lm("count ~ dose", d, y=y),
    "needs data": lambda: js.lm("count ~ dose"),
    r"write \*\* for a power": lambda: js.lm("count ~ I(w^2)", d),
    "arithmetic must be inside": lambda: js.lm("count / w ~ dose", d),
    "column named '1'": lambda: js.lm("count ~ .", {"count": y, 0: x, 1: x**2}),
    r"'a b' holds numbers as text.*C\(`a b`\)": lambda: js.lm("y ~ Q('a b')", {"y": y, "a b": ["1,5", "2,5"] * 3}),
    "'mass' holds a different value in most rows": lambda: js.lm(
        "y ~ mass", dict(y=range(30), mass=[f"{i} kg" for i in range(30)])
    ),
    "has the value 'n/a'": lambda: js.glm(x, ["1", "n/a"] * 3, family="binomial"),
    r"y\['a'\] and the frame have different": lambda: js.lm("~ dose", d, y={"a": d["count"][::-1]}),
    "'dose' must hold numbers": lambda: js.lm("count ~ dose", d).predict(dict(dose=pd.Timestamp("2025-01-01"))),
    "cannot be read": lambda: js.lm("count ~ dose +* (", d),
    "pass it as offset=": lambda: poisson("count ~ offset(dose)", d),
    "no columns": lambda: js.lm("count ~ 0", d),
    "by= cannot be combined": lambda: js.lm(X, [y, y], by=d.site),
    "complex": lambda: js.lm(X, y + 1j),
    "level must": lambda: js.lm(X, y).confint(95),
    "scale='logit'": lambda: js.lm(X, y).predict(X, scale="logit"),
    "had 2 columns": lambda: js.lm(X, y).predict(x),
    "'site' has the level 'z'": lambda: js.lm("count ~ site", d).predict(dict(site=["a", "z"])),
    r"'C\(w\)' has the level 7": lambda: js.lm("count ~ C(w)", d).predict(dict(w=[7])),
    "has the level 'c'": lambda: js.lm("count ~ C(site, levels=['b', 'a'])", d),
    "'dose' was numeric in the fit": lambda: js.lm("count ~ dose + site", d).predict(dict(dose=["a"], site=["a"])),
    "pass offset= for the new rows": lambda: poisson(X, y, offset=x).predict(X),
    "offset= does not apply": lambda: poisson(X, y).predict(X, offset=x),
    "infinite in new row 5": lambda: js.lm(x, y).predict(d.ratio),
    "reps must": lambda: js.bootstrap(js.lm(X, y), 0),
    "kind='jackknife'": lambda: js.bootstrap(js.lm(X, y), kind="jackknife"),
    "seed must": lambda: js.bootstrap(js.lm(X, y), seed=1.5),
    "take a member": lambda: js.bootstrap(js.lm(X, [y, y])),
    "quasipoisson has none": lambda: js.bootstrap(js.glm(X, y, family="quasipoisson"), kind="parametric"),
    "6,000 columns, and the limit is 5,000": lambda: js.lm(np.zeros((6, 5999)), y),
    r"GiB. The term 'C\(id\)' makes 199,999": lambda: js.lm(
        "y ~ C(id)", dict(id=np.arange(200_000), y=np.ones(200_000))
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_its_cause(message):
    with pytest.raises(js.DataError, match=message):
        BAD_CALLS[message]()


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="wieghts"):
        js.lm(X, y, wieghts=x)


def test_a_design_too_large_for_memory_is_refused():
    n = 3_000_000
    with pytest.raises(js.DataError, match=r"GiB.*'C\(store\)'"):
        js.lm("y ~ C(store)", dict(store=np.arange(n) % 4900, y=np.ones(n)))


def test_a_warning_points_at_the_caller():
    with pytest.warns(js.FitWarning) as caught:
        js.lm(np.c_[x, x], y)
    assert caught[0].filename == __file__


def test_with_64_bit_mode_off_work_is_in_single_precision():
    expected = js.glm(x, [0, 1, 0, 0, 1, 1], family="binomial").coef[1]
    script = f"""
import jax, numpy as np, pytest, jaxstat as js
x, y = np.arange(6.0), np.array([0, 1, 0, 0, 1, 1])
fits = js.glm(x, y, family="binomial"), js.glm("y ~ x", dict(x=x, y=y), family="binomial")
for fit in (*fits, jax.jit(lambda x: js.glm(x, y, family="binomial"))(x), js.glm(x, [y, y], family="binomial")[1]):
    assert fit.coef.dtype == np.float32 and abs(fit.coef[1] - {expected}) < 1e-4, fit.coef
assert np.isfinite(js.bootstrap(js.lm(x, y), 20, seed=0).se).all()
pytest.raises(js.DataError, js.lm, x, y, dtype="float64")
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "JAX_ENABLE_X64": "0"}, check=True)
