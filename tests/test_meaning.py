"""An input is read as its user means it, and labels come back as they were given."""

import datetime
import enum
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats
from support import close, same_fit

import jaxstat as js
from jaxstat import sklearn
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


def three_classes(labels):
    codes = np.arange(60)[::-1] % len(labels)
    X = np.random.default_rng(0).normal(size=(60, 2)) + 2 * codes[:, None]
    return X, codes, [labels[code] for code in codes]


@pytest.mark.parametrize("kind", LABELS)
def test_a_rule_answers_in_the_callers_own_labels(kind):
    labels = LABELS[kind]
    X, codes, y = three_classes(labels)
    shares = np.arange(1, len(labels) + 1) / sum(range(len(labels) + 1))
    priors, plain = dict(zip(labels[::-1], shares[::-1], strict=True)), js.lda(X, codes, priors=shares)
    expected, frame = [labels[code] for code in plain.predict(X)], dict(a=X[:, 0], b=X[:, 1], y=y)
    densities = [stats.multivariate_normal(mean, plain.cov).logpdf for mean in plain.means]
    for rule in (
        js.lda(X, y, priors=priors),
        js.lda(X, pd.Series(y, dtype=object), priors=priors, classes=labels[::-1]),
        js.lda("y ~ a + b", frame, priors=priors),
        js.lda("C(y) ~ a + b", frame, priors=priors),
        js.bayes_rule(dict(zip(labels[::-1], densities[::-1], strict=True)), priors=priors),
    ):
        assert identical(rule.classes.tolist(), labels) and identical(rule.predict(X).tolist(), expected)
        assert str(labels[0]) in str(rule)


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_predicted_dates_equal_the_callers(unit):
    X, codes, y = three_classes(np.array(["2024-01-01", "2024-02-01"], f"M8[{unit}]"))
    assert ((js.qda(X, np.array(y)).predict() == np.array(y)) == (js.qda(X, codes).predict() == codes)).all()


@pytest.mark.parametrize("labels", [[False, True], ["no", " yes"], ["Lund", DECOMPOSED], list(Colour)[:2]], ids=str)
def test_a_binomial_rule_answers_in_the_responses_own_labels(labels):
    X, codes, y = three_classes(labels)
    expected = [labels[code] for code in js.classifier(js.glm(X, codes, family="binomial")).predict()]
    frame = pd.DataFrame(dict(a=X[:, 0], b=X[:, 1], y=y))
    for arguments in ((X, y), (X, np.array(y)), (X, frame[["y"]]), ("y ~ a + b", frame)):
        assert identical(js.classifier(js.glm(*arguments, family="binomial")).predict().tolist(), expected)
    batch = js.glm("y + again ~ a + b", frame.assign(again=y), family="binomial")
    assert identical(js.classifier(batch[1]).predict().tolist(), expected)


@pytest.mark.parametrize("labels", [["no", " yes", "z"], ["no", "yes", "yes "], [COMPOSED, DECOMPOSED, "Lund"]])
def test_scikit_learns_classes_keep_its_own_order(labels):
    X, codes, y = three_classes(labels)
    ours = sklearn.LinearDiscriminantAnalysis(priors=dict(zip(labels, [0.2, 0.3, 0.5], strict=True))).fit(X, y)
    plain = js.lda(X, codes, priors=[0.2, 0.3, 0.5])
    assert ours.predict(X).tolist() == [labels[code] for code in plain.predict()]
    close(ours.predict_proba(X), plain.posterior()[:, np.argsort(labels)])


def labelled_calls(d):
    """For each argument: a call, and a labelled value in the right order."""
    variables, responses, classes = ["x", "z", "w"], ["k", "m"], ["a", "b", "c"]
    d = d.assign(k=np.arange(60) % 7, m=np.arange(60) ** 2 % 11)
    fit, both = js.glm("flag ~ x + z", d, family="binomial"), js.mlm(d[["x", "z"]], d[responses])
    batch, rule, X = js.lm("k + m ~ x + z", d), js.lda("g ~ x + z + w", d), d[variables]
    pca, mean, cov = js.pca(X), X.mean(), X.cov()
    by_name, by_member = pd.Series([0.1, 0.7, -0.2], fit.names), pd.Series([0.25, 0.75], responses)
    rows = pd.DataFrame([[0, 1, -1], [1, 2, 0]], ["first", "second"], fit.names)
    table = pd.DataFrame([[3.0, 0, 0.1], [4, 0.2, 0]], responses, fit.names)
    counts = dict(data=d, family="negative_binomial")
    return {
        "contrast": (lambda a: fit.contrast(a).coef, by_name),
        "test matrix": (lambda a: fit.test(a).stat, rows.reset_index(drop=True)),
        "value": (lambda a: fit.test(value=a).stat, by_name),
        "value of rows": (lambda a: fit.test(rows, a).stat, pd.Series([1, 2], rows.index)),
        "value of members": (lambda a: batch.test(value=a).stat, table),
        "change": (lambda a: fit.odds_ratios(change=a), by_name),
        "point": (lambda a: fit.region().contains(a), pd.Series(fit.coef, fit.names)),
        "start": (lambda a: js.glm("flag ~ x + z", d, family="binomial", start=a).n_iter, fit.table().coef),
        "starts": (lambda a: js.glm("k + m ~ x + z", d, family="poisson", start=a).n_iter, table.mul([0.3, 2], axis=0)),
        "theta": (lambda a: js.glm("k + m ~ x", theta=a, **counts).se, by_member),
        "ridge": (lambda a: js.glm("k + m ~ x", d, ridge=a).coef, 100 * by_member),
        "quantile": (lambda a: js.quantreg("k + m ~ x", d, quantile=a).objective, by_member),
        "combine": (lambda a: both.interval(d[:2], combine=a), by_member),
        "priors": (lambda a: js.lda("g ~ x", d, priors=a).priors, pd.Series([0.2, 0.3, 0.5], classes)),
        "costs": (lambda a: js.qda("g ~ x", d, costs=a).costs, pd.DataFrame(np.tri(3, k=-1), classes, classes)),
        "mean": (lambda a: js.pca_from_cov(cov, mean=a).mean, mean),
        "means": (lambda a: js.optimum_error_rate(0 * mean, a, cov), mean),
        "cov": (lambda a: js.optimum_error_rate(0 * mean, mean, a), cov),
        "predictor's mean": (lambda a: js.linear_predictor(a, cov, "x").intercept, mean),
        "centres": (lambda a: js.kmeans(X, 2, init=a).labels, X[:2]),
        "scores": (pca.inverse_transform, pd.Series([1, 2, 3], ["PC1", "PC2", "PC3"])),
        "row of pca": (pca.transform, X.iloc[0]),
        "row of a rule": (rule.posterior, X.iloc[0]),
        "row of a region": (lambda a: both.prediction_region(a).center, X.iloc[0, :2]),
        "rows of a fit": (js.lm(X, d.y).predict, X[:3]),
    }


def test_labelled_input_is_matched_by_label(d):
    for name, (call, value) in labelled_calls(d).items():
        expected = call(value.to_numpy())
        is_table = value.ndim == 2 and value.index.dtype.kind != "i"
        backward = value.iloc[::-1] if value.ndim == 1 else value.iloc[:: -1 if is_table else 1, ::-1]
        others = [dict(backward)] if value.ndim == 1 else [] if is_table else [pl.from_pandas(backward)]
        for given in (backward, *others, type(value)(value.to_numpy())):
            np.testing.assert_allclose(call(given), expected, 1e-9, err_msg=name)
        last = value.axes[-1][-1]
        with pytest.raises(js.DataError, match=rf"'stranger'|'{last}'"):
            call(value.rename({last: "stranger"}, axis=value.ndim - 1))


def test_labels_that_are_left_out_or_are_numbers(d):
    fit = js.glm("flag ~ x + z", d, family="binomial")
    contrasts = fit.contrast(pd.DataFrame(dict(z=[1, 0], x=[-1, 2]), ["gap", "twice"]))
    assert contrasts.names == ["gap", "twice"]
    close(contrasts.coef, fit.contrast("z - x, 2*x").coef)
    close(fit.test([{"z": 1}, {"x": 1}], {"x": 1, "z": 0}).stat, fit.test("x = 1, z = 0").stat)
    close(fit.odds_ratios(change={"z": 5}), fit.odds_ratios(change=[1, 1, 5]))
    close(fit.predict(d.iloc[4]), fit.fitted[4:5])
    close(js.lm(d.x, d.y).predict(d), js.lm(d.x, d.y).fitted)
    with pytest.raises(js.DataError, match="one for each member"):
        js.glm("y ~ x + z", d, ridge=pd.Series(dict(x=1, z=2)))
    X, codes, _ = three_classes(range(3))
    priors = pd.Series([0.2, 0.3, 0.5])
    close(js.lda(X, pd.Categorical(codes, [2, 0, 1]), priors=priors).priors, [0.5, 0.2, 0.3])
    close(js.lda(X, codes + 1, priors=priors).priors, priors)


def test_frames_of_row_options_and_of_distances_are_matched(d):
    y, weights = d[["y", "w"]], d[["y", "w"]].abs()
    expected = js.lm(d.x, y, weights=weights.to_numpy().T)
    same_fit(js.lm(d.x, y, weights=weights[["w", "y"]]), expected)
    same_fit(js.lm(d.x, y, weights=weights.add_prefix("of ")), expected)
    names = list("abcde")
    distances = pd.DataFrame(abs(np.subtract.outer(*[d.x.to_numpy()[:5]] * 2)), names, names)
    close(js.hclust(distances[list("cabed")], metric="precomputed").merges, js.hclust(d[["x"]][:5]).merges)
    with pytest.raises(js.DataError, match="has 'f' and lacks 'e'"):
        js.hclust(distances.rename(columns=dict(e="f")), metric="precomputed")


@pytest.fixture
def trials():
    """Binomial rows, the same as one row a person, and the ways to give the first to `glm`."""
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(dict(x=rng.normal(size=12), arm=list("ab") * 6, n=rng.integers(2, 30, 12)))
    rows["k"] = rng.binomial(rows.n, 1 / (1 + np.exp(-rows.x)))
    split = pd.concat([rows.assign(k=1, n=rows.k), rows.assign(k=0, n=rows.n - rows.k)], ignore_index=True)
    ways = [
        dict(data=rows, trials="n"),
        dict(data=rows.assign(k=rows.k / rows.n), weights="n"),
        dict(data=split, freq="n"),
        dict(data=split, weights="n"),
    ]
    return split.loc[split.index.repeat(split.n)], ways


def test_a_rules_errors_count_the_trials(trials):
    people, ways = trials
    expected = js.classifier(js.glm("k ~ x * arm", people, family="binomial"))
    for options in ways:
        rule = js.classifier(js.glm("k ~ x * arm", family="binomial", **options))
        close(rule.priors, expected.priors)
        for method in ("apparent", "loo"):
            close(rule.confusion(method), expected.confusion(method))


def same_effects(found, expected, names=None):
    assert found.names == (names or expected.names)
    close([found.coef, found.se], [expected.coef, expected.se], 1e-6)


@pytest.mark.parametrize("formula", ["k ~ x * arm", "k ~ x"])
def test_effects_average_over_the_trials(trials, formula):
    people, ways = trials
    expected = js.glm(formula, people, family="binomial").marginal_effects()
    for options in ways:
        same_effects(js.glm(formula, family="binomial", **options).marginal_effects(), expected)


def test_precision_weights_count_no_units(d):
    fit = js.lm("y ~ x + I(x**2)", d, weights=np.arange(60) % 5 + 1)
    same_effects(fit.marginal_effects(), fit.contrast([0, 1, 2 * d.x.mean()]), ["x"])


@pytest.fixture
def steps():
    """Whole numbers lie on the steps' very edges."""
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(dict(x=rng.integers(0, 13, 200) / 2, z=rng.normal(size=200), g=np.resize(["a", "b"], 200)))
    return frame.assign(y=rng.poisson(np.exp(0.1 * frame.x + 0.3 * (frame.x > 3))), k=rng.integers(0, 3, 200))


@pytest.mark.parametrize(
    ("terms", "step", "values"),
    [
        ("{}", "I(x > 3)", lambda d: d.x > 3),
        ("x * {} + z", "I(x >= 3)", lambda d: d.x >= 3),
        ("x + g * {}", "np.where(x > z, 1, 0)", lambda d: d.x > d.z),
        ("z + {}", "I(k == 1)", lambda d: d.k == 1),
        ("x + {}", "np.floor(x)", lambda d: np.floor(d.x)),
        ("z + {}", "k.map({0: 1.0, 1: 5.0, 2: 6.0})", lambda d: d.k.map({0: 1.0, 1: 5.0, 2: 6.0})),
        ("x + {}", "C(x // 3)", lambda d: pd.Categorical(d.x // 3)),
        ("k + {}", "I(k % 2)", lambda d: d.k == 1),
        ("x + {}", "lag(x)", lambda d: d.x.shift()),
    ],
)
def test_a_step_or_a_lag_has_the_effect_of_a_column(steps, terms, step, values):
    found = js.glm("y ~ " + terms.format(step), steps, family="poisson").marginal_effects()
    expected = js.glm("y ~ " + terms.format("own"), steps.assign(own=values(steps)), family="poisson")
    table = expected.marginal_effects().table().rename(lambda name: name.replace("own", step))
    assert sorted(found.names) == sorted(table.index)
    close(found.table(), table.loc[found.names], 1e-6)


def test_a_boolean_column_has_a_contrast(steps):
    steps["high"] = steps.x > 3
    fit = js.glm("y ~ z + high", steps, family="poisson")
    change = fit.predict(steps.assign(high=True)) - fit.predict(steps.assign(high=False))
    close(fit.marginal_effects().coef, [fit.fitted.mean() * fit.coef[1], change.mean()])


@pytest.mark.parametrize(
    ("term", "slope"),
    [
        ("np.maximum(x - 3, 0)", lambda x: np.heaviside(x - 3, 0.5)),
        ("I((x - 3.00002) * (x > 3.00002))", lambda x: x > 3),
        ("I(x * (x > 3))", lambda x: np.heaviside(x - 3, 0.5)),
        ("abs(x - 2)", lambda x: np.sign(x - 2)),
        ("np.log(1e5 * x + 1)", lambda x: 1e5 / (1e5 * x + 1)),
        ("I((x - 3) ** 3)", lambda x: 3 * (x - 3) ** 2),
    ],
)
def test_slopes_pass_over_kinks_and_jumps(steps, term, slope):
    fit = js.lm(f"y ~ x + {term}", steps, cov="HC3")
    same_effects(fit.marginal_effects(), fit.contrast([0, 1, slope(steps.x).mean()]), ["x"])


def test_an_infinite_slope_is_refused(steps):
    with pytest.raises(js.DataError, match="no finite slope where 'x' is 0"):
        js.lm("y ~ np.sqrt(x)", steps).marginal_effects()


def test_the_effect_of_a_date_is_for_a_day(steps):
    steps["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(10 * steps.x, "D")
    expected = js.lm("y ~ poly(n, 2) + g", steps.assign(n=10 * steps.x)).marginal_effects()
    same_effects(js.lm("y ~ poly(day, 2) + g", steps).marginal_effects(), expected, ["g[T.b]", "day"])


@pytest.mark.parametrize("model", [js.lm, js.quantreg])
def test_effects_of_groups_and_batches_are_their_members(steps, model):
    terms = "z * I(x > 3) + I(z**2) + lag(z)"
    steps["y"] = steps.y + steps.z**3
    grouped, batch = model(f"y ~ {terms}", steps, by="g"), model(f"y + k ~ {terms}", steps)
    for effects, i, alone in (
        (grouped.marginal_effects(), 1, model(f"y ~ {terms}", steps[steps.g == "b"])),
        (grouped[::-1].marginal_effects(), 0, grouped[1]),
        (batch.marginal_effects(), 0, model(f"y ~ {terms}", steps)),
    ):
        expected = alone.marginal_effects()
        close([effects.coef[i], effects.se[i]], [expected.coef, expected.se], 1e-6)
    plain = model(steps[["x", "z"]].to_numpy(), steps.y)
    same_effects(plain.marginal_effects(), plain.contrast(np.eye(3)[1:]), ["x0", "x1"])
