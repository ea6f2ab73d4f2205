"""Components, classification rules, clusters and linear predictors."""

from typing import Any, NamedTuple

import numpy as np

from jaxstat.backend import Array
from jaxstat.data.kept import Seal
from jaxstat.data.variables import Variables
from jaxstat.engine.problem import Problem
from jaxstat.errors import DataError
from jaxstat.models.predictor import LinearPredictor
from jaxstat.multivariate.base import Kept
from jaxstat.multivariate.components import PCA
from jaxstat.multivariate.components import Setup as ComponentSetup
from jaxstat.multivariate.hclust import Tree
from jaxstat.multivariate.kmeans import Clusters, KMeans
from jaxstat.multivariate.kmeans import Setup as KMeansSetup
from jaxstat.multivariate.known import BayesRule, Classifier
from jaxstat.multivariate.normal import LDA, QDA, Classes
from jaxstat.multivariate.normal import Setup as DiscriminantSetup
from jaxstat.multivariate.rules import Misclassification, Simulated
from jaxstat.multivariate.spectrum import Spectrum
from jaxstat.storage.functions import Supplied
from jaxstat.storage.kinds import (
    Fields,
    Kind,
    Record,
    fields_of,
    pictured,
    pictured_result,
    put_together,
    result_shape,
    same_names,
)
from jaxstat.storage.tables.regression import check_seal, read_seal
from jaxstat.storage.tables.totals import LEFT_OUT, Call, Sources, Totals, blank, pass_on, recall, recalled, work_out

_KEPT = Record(Kept, fields="shared", seal="seal")
_CONFUSIONS: Sources = {"confusion": Call("_confusion", (False,)), "loo_confusion": Call("_confusion", (True,))}


class Observations(NamedTuple):
    """An analysis's table, and after it any codes of classes. Each is in `shared` or, if members differ, in `own`."""

    shared: tuple[Array, ...]
    own: tuple[Array, ...]
    seal: Seal

    @property
    def whole(self) -> tuple[Array, ...]:
        return tuple(shared if own is None else own for shared, own in zip(self.shared, self.own, strict=True))

    def detached(self) -> "Observations":
        """With a copy of a table that the caller shares, while that is as it was."""
        if not self.seal.watched or not all(watched.is_intact() for _, watched in self.seal.watched):
            return self
        shared, own = (tuple(a.copy() if isinstance(a, np.ndarray) else a for a in part) for part in self[:2])
        return Observations(shared, own, self.seal._replace(watched=()))


def _write_observations(rows: Observations) -> Fields:
    return {
        "arrays": rows.whole,
        "shared": tuple(own is None for own in rows.own),
        "left_out": check_seal(rows.seal, Problem(next(iter(rows.whole), None), None)),
    }


def _leave_out_observations(rows: Observations, keeps_rows: bool) -> Fields:
    return {} if keeps_rows else {"arrays": tuple(map(blank, rows.whole)), "left_out": bool(rows.whole)}


def _read_observations(arrays: tuple, shared: tuple[bool, ...], **absence: Any) -> Observations:
    pairs = list(zip(arrays, shared, strict=True))
    return Observations(
        tuple(array if is_shared else None for array, is_shared in pairs),
        tuple(None if is_shared else array for array, is_shared in pairs),
        read_seal(**absence),
    )


def _analysis(name: str, cls: type, setup: Record, estimates: Record, sources: Sources) -> Kind:
    shape = result_shape(cls, setup, (estimates, "own"))

    def write(result: Any) -> Fields:
        fields = fields_of(shape, result)
        rows = Observations(*map(fields.pop, Observations._fields))
        return fields | {"rows": rows, "totals": recalled(result)}

    def for_file(result: Any, keeps_rows: bool) -> Fields:
        return {} if keeps_rows or not sources else {"totals": work_out(result, sources)}

    def read(rows: Observations, totals: Totals | None, **fields: Any) -> Any:
        return recall(put_together(shape, fields | rows._asdict()), sources, totals)

    return Kind(name, cls, write, read, for_file, is_result=True)


_DISCRIMINANT = (
    same_names(DiscriminantSetup, "variables classes response", kept=_KEPT),
    same_names(Classes, "means counts cov root priors costs n_missing status"),
    _CONFUSIONS,
)

_CLASSIFIER = result_shape(Classifier, "classes", ("fit", "costs"))
_CLASSIFIER_TOTALS: Sources = {"priors": "priors", "confusion": _CONFUSIONS["confusion"]}


def _read_classifier(totals: Totals | None, **fields: Any) -> Classifier:
    return recall(pass_on(put_together(_CLASSIFIER, fields), lambda rule: rule.fit), _CLASSIFIER_TOTALS, totals)


_BAYES_RULE = result_shape(BayesRule, ("classes", "log_densities"), ("priors", "costs"))


def _write_bayes_rule(rule: BayesRule) -> Fields:
    fields = fields_of(_BAYES_RULE, rule)
    pairs = zip(fields["classes"], fields["log_densities"], strict=True)
    return fields | {"log_densities": tuple(Supplied(f"log_densities[{label}]", f) for label, f in pairs)}


_KMEANS = result_shape(
    KMeans,
    same_names(KMeansSetup, "variables seed"),
    (same_names(Clusters, "centers labels within total n_iter status"),),
)
_KMEANS_TOTALS: Sources = {"sizes": "sizes"}


class ClustersAlone(Clusters):
    @property
    def labels(self) -> Array:
        raise DataError(LEFT_OUT)


def _write_kmeans(result: KMeans) -> Fields:
    plain = KMeans(result._static, (Clusters(*result._arrays[0]),), result._single)
    return fields_of(_KMEANS, plain) | {"totals": recalled(result)}


def _read_kmeans(totals: Totals | None, **fields: Any) -> KMeans:
    result = put_together(_KMEANS, fields)
    if fields["labels"] is None:
        result = KMeans(result._static, (ClustersAlone(*result._arrays[0]),), result._single)
    return recall(result, _KMEANS_TOTALS, totals)


KINDS = (
    _analysis(
        "components",
        PCA,
        same_names(ComponentSetup, "variables n_components standardize has_mean has_nobs", kept=_KEPT),
        same_names(Spectrum, "rounding mean scale nobs status", values="eigenvalues", vectors="eigenvectors"),
        {},
    ),
    _analysis("linear_discriminant", LDA, *_DISCRIMINANT),
    _analysis("quadratic_discriminant", QDA, *_DISCRIMINANT),
    Kind(
        "observations", Observations, _write_observations, _read_observations, _leave_out_observations, is_shared=True
    ),
    pictured("variables", same_names(Variables, "count coding", given="names")),
    Kind(
        "classifier",
        Classifier,
        lambda rule: fields_of(_CLASSIFIER, rule) | {"totals": recalled(rule)},
        _read_classifier,
        lambda rule, keeps_rows: {} if keeps_rows else {"totals": work_out(rule, _CLASSIFIER_TOTALS)},
        is_result=True,
    ),
    Kind(
        "bayes_rule", BayesRule, _write_bayes_rule, lambda **fields: put_together(_BAYES_RULE, fields), is_result=True
    ),
    pictured_result(
        "misclassification",
        Misclassification,
        same_names(Simulated, "classes seed size"),
        ("confusion", "priors", "costs"),
    ),
    Kind(
        "kmeans",
        KMeans,
        _write_kmeans,
        _read_kmeans,
        lambda result, keeps_rows: {} if keeps_rows else {"labels": None, "totals": work_out(result, _KMEANS_TOTALS)},
        is_result=True,
    ),
    pictured_result(
        "tree",
        Tree,
        ("linkage", "metric", "labels"),
        "merges",
        for_file=lambda _, keeps_rows: {} if keeps_rows else {"labels": None},
    ),
    pictured_result(
        "linear_predictor",
        LinearPredictor,
        ("responses", "variables", "names"),
        ("intercept", "coef", "response_cov", "explained_cov", "singular"),
    ),
)
