import datetime
import io
import math
import pickle
from decimal import Decimal

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import close, same_fit

import jaxstat as js


@pytest.fixture
def d():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        dict(
            x=rng.integers(1, 400, 60) / 4,
            k=rng.integers(1, 4, 60),
            big=rng.integers(60, 120, 60),
            g=rng.choice(["b", "a", "c"], 60),
            flag=rng.random(60) < 0.5,
            day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 900, 60), "D"),
            y=rng.poisson(4.0, 60),
        )
    )


@pytest.mark.parametrize(
    "terms",
    [
        "x + k",
        "0 + x",
        "g * x",
        "0 + g:C(k)",
        "C(k, contr.sum) + flag",
        "poly(x, 3) + bs(big, df=4)",
        "1",
        "scale(x):g",
        "C(g, contr.treatment(base='b'))",
        "I(x > 50) + {k ** 2}",
        "Q('x') + `big`",
    ],
)
def test_the_design_and_its_names_are_formulaics(d, terms):
    design = formulaic.model_matrix(terms, d)
    fit = js.lm(f"y ~ {terms}", d)
    assert fit.names == list(design.columns)
    close(fit.coef, np.linalg.lstsq(design.to_numpy(float), d.y)[0])
    close(fit.predict(d.iloc[[7, 2], ::-1]), fit.fitted[[7, 2]])


LIBRARIES = {
    "pandas": lambda d: d,
    "nullable": lambda d: d.convert_dtypes(),
    "arrow-backed": lambda d: pa.table(d).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda d: d.astype(object),
    "narrow": lambda d: d.astype(dict(x="float32", k="Int8", big="Int8", y="UInt8", g="category", day="M8[s]")),
    "shuffled index": lambda d: d.set_axis(np.arange(len(d))[::-1] % 7),
    "polars": lambda d: pl.from_pandas(d),
    "polars categorical": lambda d: pl.from_pandas(d).cast(dict(g=pl.Categorical, day=pl.Date, big=pl.Int8)),
    "polars enum": lambda d: pl.from_pandas(d).cast(dict(g=pl.Enum(["a", "unused", "b", "c"]))),
    "pyarrow": pa.table,
    "pyarrow dictionary": lambda d: pa.table(d.astype(dict(g="category"))),
    "lists": lambda d: pa.table(d).to_pydict(),
    "arrays": lambda d: {name: column.to_numpy() for name, column in d.items()},
}


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_kind_of_frame_gives_the_clean_fit(d, library, holes):
    formula = "y ~ center(x) + C(k) + I(big**2) + g + flag + day"
    kept = np.arange(60) >= 7 * holes
    clean = js.glm(formula, d[kept], family="poisson")
    if holes:
        d = d.astype(dict(k="Int64", big="Int64", flag="boolean", y="Int64"))
        for row, name in enumerate(d.columns):
            d.loc[row, name] = None
    frame = LIBRARIES[library](d)
    fit = js.glm(formula, frame, family="poisson")
    assert fit.names == clean.names and fit.n_missing == 7 * holes
    same_fit(fit, clean)
    close(fit.predict(frame)[kept], clean.fitted)
    assert np.isnan(fit.fitted[~kept]).all()
    assert js.lm("y ~ x", frame, by="k").groups == [1, 2, 3]


def test_dates_and_durations_count_days(d):
    start = pd.Timestamp("2025-01-01")
    base = js.lm("y ~ n", d.assign(n=(d.day - start).dt.days))
    for values in (
        d.day,
        d.day - start,
        d.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        d.day.dt.date,
        list(d.day.dt.to_pydatetime()),
    ):
        fit = js.lm("y ~ n", d.assign(n=values))
        close(fit.coef[1], base.coef[1])
        assert "n is in days" in str(fit)
    fit = js.lm("y ~ day + C(day.dt.quarter)", d)
    assert len(fit.names) == 5
    close(fit.predict(dict(day=[d.day[3].date()])), fit.fitted[3])
    close(js.lm("y ~ center(day)", d).coef[1], base.coef[1])
    curve = js.lm("y ~ poly(day, 2) + I(day > start)", d)
    close(curve.predict(d.astype(dict(day="M8[s]"))), curve.fitted)
    close(js.lm("y ~ n", dict(y=[1, 2, 4], n=[datetime.timedelta(hours=12 * h) for h in (1, 2, 4)])).coef, [0, 2])


def test_booleans_and_decimals_are_numbers(d):
    other = d.x > 50
    same_fit(js.lm("y ~ I(flag + other)", d.assign(other=other)), js.lm("y ~ n", d.assign(n=d.flag * 1 + other)))
    same_fit(js.lm("y ~ I(flag & ~other)", d.assign(other=other)), js.lm("y ~ n", d.assign(n=d.flag & ~other)))
    same_fit(js.lm("y ~ x", d.assign(x=[Decimal(x) for x in d.x])), js.lm("y ~ x", d))


def test_a_level_seen_only_in_dropped_rows_makes_no_column(d):
    d.loc[d.g == "a", "y"] = np.nan
    assert js.lm("y ~ g", d).names == ["Intercept", "g[T.c]"]


def test_missing_values_made_by_the_formula(d):
    d.loc[10, "x"] = np.nan
    fit = js.lm("y ~ lag(x)", d)
    assert np.flatnonzero(np.isnan(fit.fitted)).tolist() == [0, 11]
    same_fit(js.lm("y ~ pd.cut(big, [70, 90, 120])", d), js.lm("y ~ I(big > 90)", d[d.big > 70]))
    with pytest.raises(js.DataError, match=r"log\(big - 90\)' is undefined in row"):
        js.lm("y ~ log(big - 90)", d)


def test_a_formula_sees_the_callers_functions_and_constants_but_not_its_columns(d):
    def shifted(values, by):
        return values + by

    amount, z, scale = 3, d.x, "not the transform"
    fit = js.lm("y ~ shifted(x, amount) + scale(k)", d)
    close(fit.predict(d), js.lm("y ~ x + k", d).fitted)
    for formula in ("y ~ z", "y ~ np.log(z)"):
        with pytest.raises(js.DataError, match="no column 'z'"):
            js.lm(formula, d)
    assert amount and len(z) and scale


def test_the_dot_leaves_out_the_columns_that_options_name(d):
    assert js.lm("y ~ .", d[["x", "y", "k", "big"]], weights="k").names == ["Intercept", "x", "big"]


def test_a_text_response_names_its_event(d):
    base = js.glm("flag ~ x", d, family="binomial")
    text = d.flag.map({True: "yes", False: "no"})
    fit = js.glm("answer ~ x", d.assign(answer=text), family="binomial")
    same_fit(fit, base)
    assert "answer = 'yes'" in str(fit)
    same_fit(js.glm(d[["x"]], text, family="binomial"), base)
    reordered = js.glm("answer ~ x", d.assign(answer=pd.Categorical(text, ["maybe", "yes", "no"])), family="binomial")
    close(reordered.coef, -base.coef)
    assert "answer = 'no'" in str(reordered)


def test_names_and_levels_stay_text():
    name, level = "<i>größe</i> (m)", "__import__('os').abort() <script>"
    d = {name: [1, 2, 4, 3, 9.0], "g": [level, "A", "A", level, "A"], "net income": [1, 3, 2, 5, 4]}
    fit = js.lm(f"`net income` ~ `{name}` + g", d)
    assert fit.names == ["Intercept", name, f"g[T.{level}]"]
    close(fit.predict(d), fit.fitted)
    centred = js.lm(f"`net income` ~ center(`{name}`) + C(g)", d)
    close(centred.predict({key: values[:2] for key, values in d.items()}), fit.fitted[:2])
    for html in (fit._repr_html_(), js.lm(f"`{name}` ~ 1", d, by="g")._repr_html_()):
        assert "<i>" not in html and "<script>" not in html and "&lt;script&gt;" in html


def test_a_frame_as_the_design(d):
    fit = js.lm(d[["x", "k"]], d.y, weights=d.big)
    same_fit(fit, js.lm("y ~ x + k", d, weights="big"))
    close(fit.predict(d[["k", "g", "x"]]), fit.predict(d[["x", "k"]].to_numpy()))
    design = formulaic.model_matrix("x + g", d)
    same_fit(js.lm(design, d.y), js.lm("y ~ x + g", d), ("coef", "se", "r2"))
    assert js.lm(d.x, d.y).names == ["Intercept", "x"]


CSV = "age,income,region,bought\n" + "".join(
    f"{20 + i * 7 % 41},{1000 + i * 137.5 % 900},{'nsw'[i % 3]},{i * i % 7 % 2}\n" for i in range(45)
)
SAVED = {
    "semicolons": (CSV.replace(",", ";"), "bought"),
    "decimal commas": (CSV.replace(",", ";").replace(".", ","), "bought"),
    "a title row": ("Survey of 2024,,,\n" + CSV, "bought"),
    "a repeated header": (CSV + CSV, "bought"),
    "a stray code": (CSV.replace("1137.5", "?"), "income"),
    "quoted decimal commas": (pd.read_csv(io.StringIO(CSV)).to_csv(index=False, decimal=","), "income"),
    "spaces in the header": (CSV.replace(",", ", "), "bought"),
    "empty rows": (CSV.replace("\n", "\n\n,,,\n"), None),
    "spaces in the cells": (CSV.replace(",n,", ", n ,", 4).replace(",0\n", ", 0\n"), None),
    "blank cells": (CSV + "30,1200, ,1\n31,1300, NA,1\n", None),
    "a byte-order mark": ("\ufeff" + CSV.replace("\n", "\r\n"), None),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_gives_the_clean_fit_or_names_the_column(way):
    def fit(text):
        return js.glm("bought ~ age + income + region", pd.read_csv(io.BytesIO(text.encode())), family="binomial")

    text, column = SAVED[way]
    if column is None:
        assert fit(text).names == fit(CSV).names
        same_fit(fit(text), fit(CSV))
    else:
        with pytest.raises(js.DataError, match=column):
            fit(text)


@pytest.mark.parametrize(
    "values",
    [
        ["12,5", "3,25"],
        ["1,200", "950"],
        ["$5", "$7.50"],
        ["5%", "10%"],
        ["1", "n/a"],
        [1.5, "-"],
        ["2024-01-31", "2024-02-29"],
    ],
)
def test_numbers_and_dates_read_as_text_are_refused_unless_declared_a_factor(values):
    d = dict(price=values * 3, y=[1, 2, 4, 3, 6, 5])
    for formula in ("y ~ price", "y ~ log(price)", "y ~ I(price * 2)", "price ~ y"):
        with pytest.raises(js.DataError, match=r"'price'.*C\(price\)"):
            js.lm(formula, d)
    assert len(js.lm("y ~ C(price)", d).coef) == 2


def test_ranges_are_levels():
    assert len(js.lm("y ~ age", dict(age=["18-24", "25-34", "65+", "<18"] * 2, y=np.arange(8))).coef) == 4


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I((k > 1) + (k > 2))", lambda d: d.k - 1),
        ("I((big * 10**8) ** 2 * ((k > 1) & flag))", lambda d: (d.big * 1e8) ** 2 * ((d.k > 1) & d.flag)),
        ("g.map({'a': 1, 'b': 2, 'c': 5})", lambda d: d.g.map({"a": 1, "b": 2, "c": 5})),
        ("I(g > 'a')", lambda d: d.g != "a"),
        ("I(`a b` - a_b)", lambda d: d.x - d.big),
        ("np.log(Q('class'))", lambda d: np.log(d.big)),
        ("scale(scale)", lambda d: (d.x - d.x.mean()) / d.x.std()),
    ],
)
def test_expressions_mean_what_they_say(d, term, values):
    d = d.assign(**{"a b": d.x, "a_b": d.big, "class": d.big, "scale": d.x})
    same_fit(js.lm(f"y ~ {term}", d), js.lm("y ~ n", d.assign(n=values(d))))


def test_names_that_differ_only_in_punctuation_keep_their_own_transforms(d):
    renamed = d.rename(columns={"x": "cost $", "big": "cost %"})
    same_fit(js.lm("y ~ scale(`cost $`) + scale(`cost %`)", renamed), js.lm("y ~ scale(x) + scale(big)", d))


@pytest.mark.parametrize(
    "term", ["I(x - x.mean())", "I(x > np.median(x))", "I(day - day.min())", "C(pd.qcut(x, 3, labels=False))"]
)
def test_a_term_that_pools_the_rows_cannot_predict(d, term):
    with pytest.raises(js.DataError, match="depends on all the rows"):
        js.lm(f"y ~ {term}", d).predict(d[:2])


def test_a_row_of_weight_zero_teaches_the_coding_nothing(d):
    weights = (d.g != "a") * 1.0
    d.loc[d.g == "a", "x"] = -9999
    fit, rest = js.lm("y ~ center(log(x)) + g", d, weights=weights), js.lm("y ~ center(log(x)) + g", d[d.g != "a"])
    assert fit.names == rest.names
    same_fit(fit, rest)


def test_a_response_that_lacks_the_reference_level_does_not_rename_its_contrasts(d):
    with pytest.warns(js.FitWarning):
        fit = js.lm("y + other ~ g + x", d.assign(other=d.y.mask(d.g == "a")))
    assert fit.estimated.tolist() == [[True] * 4, [False, False, False, True]]
    assert fit[fit.status > 1].table().empty and "0 members" in str(fit[fit.status > 1])


def test_an_array_of_dates_counts_days(d):
    close(js.lm(d[["day"]].to_numpy().astype("M8[ns]"), d.y).coef, js.lm("y ~ day", d).coef)


def test_a_stored_fit_keeps_its_modules_and_no_unused_column(d):
    stored = pickle.dumps(js.lm("y ~ I(x * math.pi)", d.assign(private="never read")))
    assert b"never read" not in stored and b"private" not in stored
    close(pickle.loads(stored).predict(d), js.lm(d.x * math.pi, d.y).fitted)
