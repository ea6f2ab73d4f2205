"""An input is read as its user means it, and labels come back as they were given."""

import datetime
import enum
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import close, same_fit

import jaxstat as js
from jaxstat.data.columns import read_column

COMPOSED, DECOMPOSED = "Malm\u00f6", "Malmo\u0308"


@pytest.fixture
def d():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 4)), columns=["x", "z", "w", "y"])
    return frame.assign(g=np.resize(["b", "a", "c"], 60), flag=frame.x + frame.y > 0)


def test_ordered_types_stay_ordered():
    ordered = pd.Series(pd.Categorical(["low", "high", None], ["low", "high"], ordered=True))
    arrow = pa.array(ordered)
    enum_series = pl.Series(["low", "high", None], dtype=pl.Enum(["low", "high"]))
    for values in (enum_series, arrow, pa.chunked_array([arrow]), pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type))):
        assert read_column(values, "grade").values.equals(ordered.array)


@pytest.mark.parametrize(
    "bands",
    [
        ["<25", "25-50", ">50"],
        ["<65", "65+"],
        ["<5%", ">=5%"],
        ["$0-10k", "$10-50k", ">$50k"],
        ["0", "0", "0", "1-2", "3+"],
        ["0", "1", "2", ">2"],
        ["1", "2", "3", "4 or more"],
        ["<18", "18", "19\u201324", ">24"],
    ],
)
def test_bands_are_a_factor(d, bands):
    band = np.resize(bands, 60)
    close(js.lm("y ~ 0 + band", d.assign(band=band)).coef, d.y.groupby(band).mean())


@pytest.mark.parametrize(
    "values",
    [
        ["<5", "12.5"],
        ["<5", "6", "7", "8"],
        ["<5", "<5", "<5", "<2", "7.1"],
        ["<0.1", "3", "17", "42", ">100"],
        ["3", "17", "42", "10-20"],
    ],
)
def test_measurements_with_some_limits_are_refused(d, values):
    with pytest.raises(js.DataError, match="'lead' holds numbers as text"):
        js.lm("y ~ lead", d.assign(lead=np.resize(values, 60)))


TEXT_TYPES = {
    "text": list,
    "categorical": lambda values: pd.Categorical(values),
    "polars categorical": lambda values: pl.Series(values, dtype=pl.Categorical),
    "polars enum": lambda values: pl.Series(values, dtype=pl.Enum(sorted(set(values)))),
    "arrow dictionary": lambda values: pa.array(values).dictionary_encode(),
}


@pytest.mark.parametrize("kind", TEXT_TYPES)
def test_two_encodings_of_a_word_are_one_level(d, kind):
    def with_cities(*cities):
        return {**d, "city": TEXT_TYPES[kind]([*cities] * 15)}

    clean, mixed = with_cities("Lund", COMPOSED, COMPOSED, "Ystad"), with_cities("Lund", COMPOSED, DECOMPOSED, "Ystad")
    other = with_cities("Lund", DECOMPOSED, DECOMPOSED, "Ystad")
    for formula, options in (("y ~ city", {}), ("y ~ x", dict(by="city")), ("y ~ x", dict(cluster="city"))):
        expected = js.lm(formula, clean, **options)
        for data in (mixed, other):
            fit = js.lm(formula, data, **options)
            assert fit.names == expected.names
            close(fit.se, expected.se)
            close(fit.predict(clean), expected.fitted)
            close(expected.predict(data), expected.fitted)
    grouped = js.lm("y ~ x", other, by="city")
    assert grouped.groups == ["Lund", DECOMPOSED, "Ystad"]
    same_fit(grouped.group(COMPOSED), grouped[1])
    assert js.lda("city ~ x", mixed).classes.tolist() == ["Lund", COMPOSED, "Ystad"]


def test_levels_that_differ_in_case_get_one_warning(d):
    region = np.resize(["North", "north", "South"], 60)
    d = d.assign(region=region, declared=pd.Categorical(region))
    for call in (
        lambda: js.lm("y ~ region + region:x", d, cluster="region"),
        lambda: js.glm("y ~ C(declared)", d),
        lambda: js.quantreg("y ~ x", d, by="region"),
        lambda: js.lm(d[["x"]], d.y, cluster=region),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call().predict(d)
        assert [warning.filename for warning in caught] == [__file__]
        assert "'North' and 'north'" in str(caught[0].message)
    assert len(js.lm("y ~ region.str.lower()", d).coef) == 2


Colour = enum.Enum("Colour", ["BLUE", "GREEN", "RED"])
Grade = enum.IntEnum("Grade", ["LOW", "MIDDLE", "HIGH"])
LABELS = {
    "spaces": ["maybe ", "no", " yes"],
    "encodings": ["Lund", DECOMPOSED, "Ystad"],
    "booleans": [False, True],
    "tuples": [(1, 2), (1, 10), (2, 0)],
    "enums": list(Colour),
    "integer enums": list(Grade),
    "bytes": [b"a", b"b", b"c"],
    "dates": [datetime.date(2024, month, 1) for month in (1, 2, 3)],
    "mixed": [1, 2.5, "other"],
    "large integers": [2**62 + 1, 2**62 + 2, 2**62 + 3],
    "larger integers": [-1, 2**63 + 1, 2**70 + 1],
    "identifiers": [10**30 + 1, 10**30 + 2, 10**30 + 3],
}


def identical(found, expected):
    return [(type(label), label) for label in found] == [(type(label), label) for label in expected]


@pytest.mark.parametrize("kind", LABELS)
def test_groups_are_the_callers_own_labels(d, kind):
    labels = LABELS[kind]
    codes = np.arange(60)[::-1] % len(labels)
    by = [labels[code] for code in codes]
    fit, plain = js.lm("y ~ x", d, by=by), js.lm("y ~ x", d, by=codes)
    assert identical(fit.groups, labels)
    close(fit.group(labels[1]).coef, plain.coef[1])
    close(fit.predict(d[:1], by=by[:1]), plain.fitted[:1])
