import pickle
import sys
import types

import formulaic
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import (
    special,
    stats,  # noqa: F401
)
from support import close, same_fit

import jaxstat as js

N = 90
GRADES = ["low", "mid", "high"]


@pytest.fixture
def d():
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        dict(
            x=rng.uniform(1, 9, N),
            z=rng.normal(size=N),
            k=rng.integers(1, 5, N),
            age=rng.integers(20, 90, N).astype(np.int8),
            sales=rng.integers(5, 45, N) * 10**8,
            g=rng.choice(["b", "a", "c"], N),
            grade=pd.Categorical(rng.choice(GRADES, N), GRADES, ordered=True),
            flag=rng.random(N) < 0.5,
            day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 900, N), "D"),
            unit=rng.integers(0, 3, N),
            f=rng.integers(0, 4, N),
            y=rng.normal(size=N),
        )
    )


@pytest.fixture
def gappy(d):
    """As pandas reads a file with empty cells: integers turn into floats, and booleans into objects."""
    names = ["x", "z", "k", "g", "grade", "flag", "day", "y"]
    return d.assign(**{name: d[name].where(np.arange(N) % 41 != 4 * i + 2) for i, name in enumerate(names)})


def filled(values):
    return values.fillna(0)


def above(values):
    return values > 5


def length(values):
    return np.sqrt(values * values + 1)


def tag(values):
    return "n" + values.astype(str)


def looked_up(keys):
    return pd.Series([0, 3, 1, 4, 9]).loc[keys]


def change(values):
    return values - values.shift()


def known(values, source):
    return values.astype(float).where(source.notna())


TERMS = {
    # Fills and flags keep their rows.
    "x.fillna(0)": lambda d: d.x.fillna(0),
    "x.isna()": lambda d: d.x.isna(),
    "np.isnan(k)": lambda d: d.k.isna(),
    "I(x != x)": lambda d: d.x.isna(),
    "k.fillna(0.5)": lambda d: d.k.fillna(0.5),
    "x.fillna(z)": lambda d: d.x.fillna(d.z),
    "np.nan_to_num(x)": lambda d: d.x.fillna(0),
    "x.replace(np.nan, 2)": lambda d: d.x.fillna(2),
    "x.where(x.notna(), 2)": lambda d: d.x.fillna(2),
    "np.where(x.isna(), 0, x > 5)": lambda d: d.x > 5,
    "I(x.isna() | (x > 5))": lambda d: ~(d.x <= 5),
    "I((x > 5).fillna(False))": lambda d: d.x > 5,
    "flag.fillna(False)": lambda d: d.flag.eq(True),
    "k.isin([1, np.nan])": lambda d: ~(d.k > 1),
    "filled(x)": lambda d: d.x.fillna(0),
    "g.fillna('none')": lambda d: d.g.fillna("none"),
    "grade.fillna('none')": lambda d: d.grade.cat.add_categories("none").fillna("none"),
    "g.str.contains('a', na=False)": lambda d: d.g == "a",
    "np.log(z).fillna(0)": lambda d: np.log(d.z.where(d.z > 0, 1)),
    # Nothing else makes a value out of a missing one.
    "I(x > 5)": lambda d: known(d.x > 5, d.x),
    "I(~(x > 5))": lambda d: known(d.x <= 5, d.x),
    "I((x > 5) * z)": lambda d: known(d.x > 5, d.x) * d.z,
    "I(g != 'a')": lambda d: known(d.g != "a", d.g),
    "I(g > 'a')": lambda d: known(d.g != "a", d.g),
    "I(grade >= 'mid')": lambda d: known(d.grade != "low", d.grade),
    "I(grade.cat.codes)": lambda d: known(d.grade.cat.codes, d.grade),
    "np.where(x > 5, z, 0)": lambda d: known(d.z.where(d.x > 5, 0), d.x),
    "np.where(z > 0, np.log(z), 0)": lambda d: known(np.log(d.z.where(d.z > 0, 1)), d.z),
    "np.select([x > 6, z > 0], [2, 1])": lambda d: known(known(d.z > 0, d.z).mask(d.x > 6, 2), d.x),
    "x.where(x > 5, 0)": lambda d: d.x.mask(d.x <= 5, 0),
    "x.between(3, 6)": lambda d: known(d.x.between(3, 6), d.x),
    "x.clip(3, 6)": lambda d: d.x.clip(3, 6),
    "x.astype(int)": lambda d: np.floor(d.x),
    "np.digitize(x, [3, 6])": lambda d: np.floor(d.x / 3),
    "above(x)": lambda d: known(d.x > 5, d.x),
    "I([1 if v > 5 else 0 for v in x])": lambda d: known(d.x > 5, d.x),
    "g.isin(['a', 'b'])": lambda d: known(d.g != "c", d.g),
    "np.isin(k, [1, 2])": lambda d: known(d.k < 3, d.k),
    "looked_up(k)": lambda d: d.k.map({1: 3, 2: 1, 3: 4, 4: 9}),
    "g.str.startswith('a')": lambda d: known(d.g == "a", d.g),
    "g.map({'a': 1, 'b': 4})": lambda d: d.g.map({"a": 1, "b": 4}),
    "g.map(lambda word: word.upper())": lambda d: d.g,
    "I(day.dt.month)": lambda d: d.day.dt.month,
    "I(day.dt.is_leap_year)": lambda d: known(d.day.dt.year == 2024, d.day),
    "pd.cut(x, [2, 5, 9])": lambda d: pd.cut(d.x, [2, 5, 9]),
    "I(np.array([0, 3, 1, 4, 9])[k])": lambda d: d.k.map({1: 3, 2: 1, 3: 4, 4: 9}),
    # Integers do not wrap.
    "exp10(k)": lambda d: 10.0**d.k,
    "I(k ** -1)": lambda d: 1 / d.k,
    "I(age * age)": lambda d: d.age.astype(float) ** 2,
    "I(age.astype('int8') ** 2)": lambda d: d.age.astype(float) ** 2,
    "sales.mul(sales)": lambda d: d.sales.astype(float) ** 2,
    "np.square(sales.abs())": lambda d: d.sales.astype(float) ** 2,
    "np.prod([sales, sales], 0)": lambda d: d.sales.astype(float) ** 2,
    "sales.pipe(lambda v: v * v)": lambda d: d.sales.astype(float) ** 2,
    "length(sales)": lambda d: d.sales,
    "I(sales << 33)": lambda d: d.sales * 2.0**33,
    "C(sales**2 > 1e19)": lambda d: d.sales > 1e19**0.5,
    "I((sales * 10**9 + k) % 10)": lambda d: d.k,
    "np.add(flag, flag)": lambda d: 2 * d.flag.astype(float),
}
SEQUENCES = {
    "lag(x)": lambda d: d.x.shift(),
    "lag(x, -2)": lambda d: d.x.shift(-2),
    "lag(flag)": lambda d: d.flag.astype(float).shift(),
    "lag(g)": lambda d: d.g.shift(),
    "lag(np.log(x))": lambda d: np.log(d.x).shift(),
    "I(x.diff() > 0)": lambda d: known(d.x.diff() > 0, d.x.diff()),
    "x.diff(2)": lambda d: d.x.diff(2),
    "x.pct_change()": lambda d: d.x / d.x.shift() - 1,
    "age.cumsum()": lambda d: d.age.astype(float).cumsum(),
    "np.cumsum(k)": lambda d: d.k.cumsum(),
    "x.ffill()": lambda d: d.x.ffill(),
    "x.interpolate()": lambda d: d.x.interpolate(),
    "x.rolling(3).mean()": lambda d: d.x.rolling(3).mean(),
    "k.rolling(2, min_periods=1).max()": lambda d: d.k.rolling(2, min_periods=1).max(),
    "x.ewm(span=3).mean()": lambda d: d.x.ewm(span=3).mean(),
    "x.groupby(f).shift()": lambda d: d.x.groupby(d.f).shift(),
    "x.groupby(g).rolling(2).sum()": lambda d: d.x + d.x.groupby(d.g).shift(),
    "change(x)": lambda d: d.x.diff(),
}


@pytest.mark.parametrize("term", [*TERMS, *SEQUENCES])
def test_a_term_has_the_value_of_the_column_made_first(gappy, term):
    column = (TERMS | SEQUENCES)[term](gappy)
    fit, expected = js.lm(f"y ~ {term}", gappy), js.lm("y ~ made", gappy.assign(made=column))
    same_fit(fit, expected, ("coef", "nobs", "fitted"))
    close(fit.predict(gappy), expected.predict({"made": column}))


@pytest.mark.parametrize("term", SEQUENCES)
def test_lags_stay_within_groups(gappy, term):
    column = pd.concat([SEQUENCES[term](part) for _, part in gappy.groupby("unit")])
    made = gappy.assign(made=column)
    fit, expected = js.lm(f"y ~ {term}", gappy, by=gappy.unit.to_numpy()), js.lm("y ~ made", made, by="unit")
    same_fit(fit, expected, ("coef", "nobs"))
    close(fit.predict(gappy, by=gappy.unit), expected.predict(made))


def test_the_left_side_is_evaluated_as_the_right(gappy):
    made = gappy.assign(dy=gappy.y.groupby(gappy.unit).diff())
    same_fit(js.lm("y.diff() ~ z", gappy, by="unit"), js.lm("dy ~ z", made, by="unit"))
    same_fit(
        js.lm("scale(y) ~ np.sqrt(x) + z", gappy), js.lm("scale(y) ~ np.sqrt(x) + z", gappy.dropna(subset=[*"xyz"]))
    )
    answer = gappy.assign(a=gappy.g.notna() & (gappy.g != "a"))
    same_fit(*(js.glm(f"{y} ~ z", answer, family="binomial") for y in ("g.fillna('a').replace('c', 'b')", "a")))


@pytest.mark.parametrize(
    ("term", "levels"),
    [
        ("C(k + 1)", [3, 4, 5]),
        ("C(k.fillna(1))", [2, 3, 4]),
        ("C(lag(k))", [2, 3, 4]),
        ("C(np.minimum(k, 3))", [2, 3]),
        ("C(k.pow(2))", [4, 9, 16]),
        ("C(np.where(k > 2, k, 0))", [3, 4]),
        ("C(g.map({'a': 1, 'b': 4, 'c': 4}))", [4]),
        ("C(day.dt.quarter)", [2, 3, 4]),
        ("tag(k)", ["n2", "n3", "n4"]),
        ("C(k + 2**60)", [2**60 + 2, 2**60 + 3, 2**60 + 4]),
    ],
)
def test_integer_levels_keep_their_names(d, gappy, term, levels):
    for frame in (d, gappy):
        assert [name.rpartition("[T.")[2][:-1] for name in js.lm(f"y ~ {term}", frame).names[1:]] == [*map(str, levels)]


def test_single_precision_compares_as_in_pandas(d):
    d["x"] = (d.k / 10).astype(np.float32)
    same_fit(js.lm("y ~ I(x > 0.1)", d), js.lm("y ~ I(k > 1)", d))


LEARNERS = [
    "center(x)",
    "scale(x)",
    "standardize(x)",
    "scale(x, center=False)",
    "poly(x, 3)",
    "bs(x, df=6)",
    "bs(x, df=5, include_intercept=True)",
    "cr(x, df=4, constraints='center')",
    "cc(x, df=4, constraints='center')",
    "scale(poly(x, 2))",
    "poly(scale(np.log(x)), 2):g",
    "C(g, contr.helmert) * C(k, contr.poly)",
]


@pytest.mark.parametrize("term", LEARNERS)
def test_terms_learn_from_the_rows_in_use_with_their_frequencies(gappy, term):
    gappy.loc[gappy.f == 0, ["x", "g"]] = [-50, "unused"]
    expanded = gappy.loc[gappy.index.repeat(gappy.f)].dropna(subset=[*"xzkgy"])
    fit = js.lm(f"y ~ {term} + I(x * z * k * (g == 'a'))", gappy, freq="f")
    design = formulaic.model_matrix(f"{term} + I(x * z * k * (g == 'a'))", expanded.astype({"k": int}))
    assert fit.names == list(design.columns)
    close(fit.coef, np.linalg.lstsq(design.to_numpy(float), expanded.y)[0])


@pytest.mark.parametrize(
    "term", ["I(center(x) * center(x))", "I(x.pipe(center) ** 2)", "I(sum(center(v) ** 2 / 2 for v in (x, x)))"]
)
def test_a_transform_is_learnt_once_wherever_it_is_written(d, term):
    expected = js.lm("y ~ square", d.assign(square=(d.x - d.x.mean()) ** 2))
    close(js.lm(f"y ~ {term}", d).predict(d[:3]), expected.fitted[:3])


def test_frequencies_that_differ_by_member_or_are_traced_count_once(d):
    freq, once = np.stack([d.f + 1.0, 4.0 - d.f]), d.assign(x=d.x - d.x.mean())
    expected = js.lm("y ~ x", once, freq=freq)
    same_fit(js.lm("y ~ center(x)", d, freq=freq), expected)
    close(jax.jit(lambda f: js.lm("y ~ center(x)", d, freq=f).coef)(freq[0]), expected.coef[0])


ROWWISE = [*TERMS, *LEARNERS, "g", "grade", "flag", "day", "C(k)", "k.astype(str).str.len() + x", "hashed(g, 2):x"]
LIBRARIES = [
    lambda d: d,
    lambda d: d.convert_dtypes(),
    lambda d: d.astype({"g": "category", "grade": object}),
    lambda d: pa.table(d.reset_index(drop=True)),
    lambda d: pl.from_pandas(d),
    lambda d: pa.table(d.reset_index(drop=True)).to_pydict(),
]


@pytest.mark.filterwarnings("ignore::jaxstat.FitWarning")
@pytest.mark.parametrize("seed", range(40))
def test_any_rows_in_any_order_and_library_predict_their_fitted_values(gappy, seed):
    rng = np.random.default_rng(seed)
    first, second, third = rng.choice(ROWWISE, 3, replace=False)
    formula = f"y ~ {rng.choice(['0', '1'])} + {first} + {second}{rng.choice([' + ', ':'])}{third}"
    fit = js.lm(formula, gappy, freq=gappy.f + 1 if seed % 2 else None)
    fitted = np.flatnonzero(np.isfinite(fit.fitted))
    for library in LIBRARIES:
        rows = rng.choice(fitted, rng.choice([1, 2, 30]))
        np.testing.assert_allclose(fit.predict(library(gappy.iloc[rows])), fit.fitted[rows], 1e-6, 1e-6)


def test_new_dates_are_read_in_the_fits_time_zone(d):
    d["day"] = (d.day + pd.to_timedelta(d.k, "h")).dt.tz_localize("Asia/Tokyo")
    fit = js.lm("y ~ I(day.dt.hour)", d)
    close(fit.predict(d.assign(day=d.day.dt.tz_convert("UTC"))), fit.fitted)


@pytest.mark.parametrize(("term", "bad"), [("bs(x, df=4)", 9.5), ("log(x)", -1), ("log(x)", 0), ("center(log(x))", -1)])
def test_one_new_row_out_of_range_spoils_no_other(d, term, bad):
    fit = js.lm(f"y ~ {term}", d)
    close(fit.predict({"x": [d.x[0], bad]}), [fit.fitted[0], np.nan])


@pytest.mark.parametrize(
    "formula",
    [
        *(f"y ~ {t}" for t in ("log(z)", "I(log(z) > 0)", "lag(log(z))", "center(log(z))", "I(z**0.5)", "I(f / f)")),
        "y ~ bs(x, df=4, upper_bound=5)",
        "log(z) ~ x",
    ],
)
def test_an_undefined_value_in_the_fit_is_an_error(d, formula):
    with pytest.raises(js.DataError, match="undefined in row"):
        js.lm(formula, d)


def test_an_undefined_value_in_a_dropped_row_is_none(d):
    d["x"] = d.x.where(d.z > 0)
    for formula in ("y ~ log(z) + x", "y ~ log(z) + log(x)", "log(z) ~ x", "log(z) ~ log(x)"):
        same_fit(js.lm(formula, d), js.lm(formula, d[d.z > 0]))


@pytest.mark.parametrize(
    "term",
    [
        "x.fillna(x.mean())",
        "x.rank()",
        "g.str.get_dummies().iloc[:, 1:]",
        "x.rank().diff()",
        "I(x.diff() / x.std())",
        "x.groupby(g).transform('mean')",
        "x.pipe(lambda v: v / v.max())",
        "pd.cut(x, 3)",
        "I(x / x.iloc[0])",
    ],
)
def test_a_term_that_reads_all_the_rows_cannot_predict(d, term):
    fit = js.lm(f"y ~ {term}", d)
    with pytest.raises(js.DataError, match="depends on all the rows"):
        fit.predict(d[:5])


def test_new_rows_of_another_kind_are_refused(d):
    fit = js.lm("y ~ I(k == 2) + I(g == 'a')", d)
    close(fit.predict(d.astype({"k": "category"})), fit.fitted)
    for name, value in (("k", "two"), ("g", 2)):
        with pytest.raises(js.DataError, match=f"'{name}' must hold"):
            fit.predict(d.assign(**{name: value}))


def test_a_curve_passes_over_filled_values_and_refuses_lags(gappy):
    fit = js.lm("y ~ x.fillna(0) + g.fillna('none')", gappy)
    x, y = js.plot.response_curve(fit, at={"g": "a"}).lines[-1].get_data()
    close(y, fit.coef[0] + fit.coef[1] * x)
    assert np.isfinite(js.plot.response_curve(fit).lines[-1].get_data()).all()
    js.plot.diagnostics(fit)
    with pytest.raises(js.DataError, match="reads other rows"):
        js.plot.response_curve(js.lm("y ~ lag(x)", gappy))


def test_options_that_summarize_the_rows_are_learnt(d):
    fit = js.lm("y ~ bs(x, knots=np.quantile(x, [0.3, 0.6])) + C(g, levels=sorted(g.unique()))", d)
    close(fit.predict(d[:1]), fit.fitted[:1])


def test_the_callers_function_wins_and_its_other_values_hide_nothing(d):
    def center(values):
        values -= 1
        return values

    scale, abs, before = 3, "no function", d.x.copy()  # noqa: F841
    made = d.assign(a=d.x - 1, b=3 * (d.z - d.z.mean()) / d.z.std(), c=d.z.abs())
    same_fit(js.lm("y ~ center(x) + I(scale * scale(z)) + abs(z)", d), js.lm("y ~ a + b + c", made))
    assert d.x.equals(before)


def test_the_callers_stateful_transform_keeps_its_state(d):
    @formulaic.transforms.stateful_transform
    def less_median(values, _state=None):
        return values - _state.setdefault("median", values.median())

    fit = js.lm("y ~ less_median(x)", d, freq="f")
    expected = js.lm("y ~ x", d.assign(x=d.x - d.x.repeat(d.f).median()), freq="f")
    same_fit(fit, expected)
    close(fit.predict(d[:2]), expected.fitted[:2])


@pytest.mark.parametrize("knot", ["table['knot']", "row[0]", "array[0]", "space.knot", "module.knot", "read()"])
def test_what_the_caller_changes_afterwards_alters_nothing(d, knot):
    table, row, array = {"knot": 3}, [3], np.array([3])
    space, module = types.SimpleNamespace(knot=3), types.ModuleType("settings")
    module.knot = 3

    def read():
        return row[0]

    fit = js.lm(f"y ~ g + g:np.maximum(x - {knot}, 0)", d)
    tests = js.anova(js.lm("y ~ g + g:np.maximum(x - 3, 0)", d), 3)
    table["knot"] = row[0] = array[0] = space.knot = module.knot = 6
    close(fit.predict(d), fit.fitted)
    close(js.anova(fit, 3).to_numpy(), tests.to_numpy())


def test_a_change_that_no_copy_keeps_out_is_refused(d):
    class Settings:
        knot = 3

    def hinge(values):
        return np.maximum(values - Settings.knot, 0)

    fit = js.lm("y ~ hinge(x)", d)
    close(fit.predict(d), fit.fitted)
    Settings.knot = 6
    with pytest.raises(js.DataError, match=r"'hinge\(x\)' no longer gives"):
        fit.predict(d)


def test_every_kind_of_model_follows_the_terms(gappy):
    made = gappy.assign(a=gappy.x.shift(), b=gappy.g.fillna("none"))
    written, plain = "lag(x) * g.fillna('none')", "a * b"
    same_fit(js.quantreg(f"y ~ {written}", gappy), js.quantreg(f"y ~ {plain}", made), ("coef",))
    close(js.mlm(f"y + z ~ {written}", gappy).coef, js.mlm(f"y + z ~ {plain}", made).coef)
    close(js.lda("unit ~ lag(x) + z", gappy).means, js.lda("unit ~ a + z", made).means)
    close(*(js.anova(js.lm(f"y ~ {terms}", made), 3).to_numpy() for terms in (written, plain)))
    searches = [js.stepwise(f"y ~ {terms} + z", made, keep="z", freq="f").fit for terms in (written, plain)]
    same_fit(*searches)
    made["a"] = gappy.x.groupby(gappy.unit).shift()
    fits = [js.lm(f"y ~ {terms} * C(f > 1)", made, by="unit") for terms in ("lag(x)", "a")]
    close(*(js.anova(fit, 3).to_numpy() for fit in fits))
    close(*(js.anova(fit[1], 3).to_numpy() for fit in fits))


@pytest.mark.parametrize("joiner", ["({})**4", "({0}):({0}):({0})", "({})**1000000000"])
def test_an_oversized_formula_is_refused_before_it_is_expanded(joiner):
    names = [f"x{i}" for i in range(40)]
    data = dict.fromkeys([*names, "y"], np.arange(5.0))
    for right in (joiner.format("+".join(names)), "*".join(names)):
        with pytest.raises(js.DataError, match="more than 5,000 terms"):
            js.lm(f"y ~ {right}", data)


@pytest.mark.filterwarnings("ignore::jaxstat.FitWarning")
@pytest.mark.parametrize(
    "terms", ["(x + g + z)**2", "(x + g + z)**5", "(x + g) * (z + flag)", "g / x + 2:z", "0 + g:C(k)"]
)
def test_products_and_powers_expand_as_formulaics(d, terms):
    design, fit = formulaic.model_matrix(terms, d), js.lm(f"y ~ {terms}", d)
    assert fit.names == list(design.columns)
    close(fit.coef, np.linalg.lstsq(design.to_numpy(float), d.y)[0])


@pytest.mark.parametrize(
    "terms",
    [
        *LEARNERS,
        "x + z",
        "pd.cut(x, [0, 5, np.inf]) + I(grade > 'low')",
        "C(day.dt.tz_localize('Asia/Tokyo').dt.floor('400D')) + C(day.dt.to_period('Y')):x",
        "C(day.dt.floor('400D').dt.date) + length(x)",
    ],
)
def test_a_stored_formula_predicts_without_its_rows(d, terms, tmp_path):
    fit = js.lm(f"y ~ {terms}", d)
    js.save(fit, tmp_path / "fit", data=False)
    restored = js.load(tmp_path / "fit", functions={"length": length} if "length" in terms else None)
    assert restored.names == fit.names
    close(restored.predict(d[:4]), fit.fitted[:4])


CODES = {"a": 1, "b": 5, "c": 2, np.nan: 1}


def landfill(values):
    return values > 5


@pytest.mark.parametrize(
    "column, own, is_kept",
    [
        ("z", lambda v: np.nan_to_num(v), True),
        ("z", lambda v: np.fmax(v, 0), True),
        ("z", lambda v: v != v, True),
        ("z", lambda v: np.where(v == v, v > 0, 0), True),
        ("g", lambda v: v.map(CODES), True),
        ("g", lambda v: [CODES[e] if isinstance(e, str) else 0 for e in v], True),
        ("grade", lambda v: v.cat.codes, False),
        ("x", landfill, False),
        ("z", lambda v: np.select([v < -1, v > 1], [0, 2], 1), False),
        ("z", lambda v: np.digitize(v, [-1, 1]), False),
        ("z", lambda v: v.apply(lambda e: max(0, e)), False),
        ("k", lambda v: v.isin([1, 2]), False),
        ("k", lambda v: v % 2 == 0, False),
        ("k", lambda v: [1 if e % 2 else 0 for e in v.tolist()], False),
        ("day", lambda v: v.dt.month == 1, False),
        ("g", lambda v: v == "a", False),
        ("day", lambda v: v.dt.day_of_week.isin([5, 6]), False),
    ],
)
def test_own_function_keeps_the_rows_that_it_fills(gappy, column, own, is_kept):
    made = pd.Series(own(gappy[column])).astype(float)
    expected = js.lm("y ~ made", gappy.assign(made=made if is_kept else made.where(gappy[column].notna())))
    fit = js.lm(f"y ~ own({column})", gappy)
    assert fit.nobs == expected.nobs
    close(fit.coef, expected.coef)
    row = np.flatnonzero(gappy[column].isna())[:1]
    close(fit.predict(gappy.iloc[row]), expected.fitted[row])


def test_own_function_makes_no_level_of_a_missing_value(gappy):
    def label(values):
        return [f"site {value}" for value in values]

    close(js.lm("y ~ label(g)", gappy).coef, js.lm("y ~ g", gappy).coef)


def previous(values):
    earlier = np.zeros(len(values))
    earlier[1:] = np.asarray(values)[:-1]
    return earlier


@pytest.mark.parametrize(
    "term, make",
    [
        ("previous(z)", lambda z: z.shift(fill_value=0)),
        ("np.r_[np.nan, z[:-1]]", lambda z: z.shift()),
        ("np.append(np.nan, np.diff(z))", lambda z: z.diff()),
    ],
)
@pytest.mark.parametrize("by", [None, "unit"])
def test_lag_by_hand_stays_within_groups(gappy, term, make, by):
    table = gappy.assign(made=make(gappy.groupby(by).z if by else gappy.z))
    fit, expected = (js.lm(f"y ~ {right} + center(x)", table, by=by) for right in (term, "made"))
    close(fit.coef, expected.coef)
    close(fit.predict(table), expected.predict(table))


def test_own_summary_is_of_all_groups(d):
    def centred(values):
        return values - values.mean()

    close(js.lm("y ~ centred(x)", d, by="unit").coef, js.lm("y ~ center(x)", d, by="unit").coef)


def test_own_power_or_quotient_must_be_defined(d):
    def root(values):
        return (2 * values) ** 0.5

    def share(values):
        return (values - 1) / (values - 1) * values

    def trimmed(values):
        return (values**2 / 2).where(values > 0)

    for term in ("root(z)", "share(k)"):
        with pytest.raises(js.DataError, match="is undefined in row"):
            js.lm(f"y ~ {term}", d)
    assert js.lm("y ~ trimmed(z)", d).nobs == (d.z > 0).sum()


def test_a_comparison_as_response_has_boolean_classes(gappy):
    rules = js.classifier(js.glm("I(y > 0) ~ x", gappy, family="binomial")), js.lda("I(y > 0) ~ x", gappy)
    for rule in rules:
        assert [type(label) for label in np.asarray(rule.classes).tolist()] == [bool, bool]
        assert rule.predict(gappy.dropna()).dtype == bool


def test_a_bare_attribute_is_told_its_spelling(d):
    with pytest.raises(js.DataError, match=r"I\(day.dt.year\)"):
        js.lm("y ~ day.dt.year", d)


@pytest.mark.parametrize("knots", ["np.quantile(x, [0.3, 0.6])", "x.quantile([0.3, 0.6])", "[x.median()]"])
def test_knots_at_a_summary_come_from_the_rows_in_use(gappy, knots):
    used = gappy.dropna(subset=["x", "y", "z"])
    x = used.x.repeat(used.f)
    fixed = list(eval(knots, {"np": np, "x": x}))  # noqa: F841
    fit = js.lm(f"y ~ bs(x, knots={knots}) + z.abs()", gappy, freq="f")
    close(fit.coef, js.lm("y ~ bs(x, knots=fixed) + z.abs()", used.loc[x.index]).coef)
    close(fit.predict(gappy.iloc[5:8]), fit.predict(gappy)[5:8])


def test_one_gap_spoils_no_rank_or_median(gappy):
    close(js.lm("y ~ I(x > np.median(x))", gappy).coef, js.lm("y ~ I(x > x.median())", gappy).coef)
    close(js.lm("y ~ stats.rankdata(x)", gappy).coef, js.lm("y ~ x", gappy.assign(x=gappy.x.rank())).coef)


def test_a_column_has_its_name_in_a_term(d):
    assert js.lm("y ~ pd.concat([x, z], axis=1)", d).names[1].endswith("[x]")


@pytest.mark.parametrize("kind", [object, "category"])
@pytest.mark.parametrize("label", [" b", "Malmo\u0308"])
def test_a_level_is_found_as_the_data_spell_it(d, kind, label):
    spelt = d.assign(g=d.g.replace("b", label).astype(kind))
    table = {"a": 0, label: 1, "c": 0}
    series = pd.Series(table)  # noqa: F841
    terms = [f"I(g == {label!r})", "I(label == g)", "g.isin([label])", "np.isin(g, [label])", "g.eq(label)"]
    for term in (*terms, "g.map(table)", "g.map(series)", f"I(g == {label.strip()!r})"):
        fit, expected = js.lm(f"y ~ {term}", spelt), js.lm("y ~ I(g == 'b')", d)
        close(fit.coef, expected.coef)
        close(fit.predict(spelt.iloc[:4]), expected.fitted[:4])


@pytest.mark.skipif(sys.hexversion < 0x030F0000, reason="needs the lazy imports of Python 3.15")
def test_a_formula_reads_its_callers_lazy_imports():
    program = """
lazy import math
lazy import numpy as np
lazy import scipy.special as special
lazy from math import pi
lazy from scipy.special import expit
def times_e(values):
    return values * math.e
fit = js.lm("y ~ np.log(x) + special.erf(x) + expit(x) + I(x * pi) + times_e(x**2)", data)
"""
    x, y = np.random.default_rng(0).uniform(0.1, 3, (2, 50))
    exec(program, scope := {"js": js, "data": {"x": x, "y": y}})
    expected = js.lm(np.c_[np.log(x), special.erf(x), special.expit(x), x * np.pi, x**2 * np.e], y)
    close(scope["fit"].coef, expected.coef)
    close(pickle.loads(pickle.dumps(scope["fit"])).predict({"x": x}), expected.fitted)
