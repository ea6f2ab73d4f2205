"""The fits of `mle`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstat.backend import Array, allowing
from jaxstat.engine.general import FREE, POSITIVE, UNIT, Maximum, Sample, Specification, row_logliks
from jaxstat.errors import DataError
from jaxstat.families.staging import Staged, stage
from jaxstat.models.general import _of_flat
from jaxstat.results.general import Layout, Likelihood, MLEFit
from jaxstat.storage.functions import Absent
from jaxstat.storage.kinds import Fields, Kind, fields_of, pictured, put_together, result_shape, same_names
from jaxstat.storage.tables.families import check_reproduces, traced_alike, wrong_arguments
from jaxstat.storage.tables.structures import Structure
from jaxstat.storage.tables.totals import LEFT_OUT, Sources, Totals, blank, recall, recalled, work_out

_CONSTRAINTS = {FREE: "free", POSITIVE: "positive", UNIT: "unit"}
_ADVICE = ". If it needs classes of your own, pass an example of the parameters as 'init', or of the data as 'row'"
_SAMPLE = same_names(Sample, "values captured weights freq cluster copies")
_FIT = result_shape(
    MLEFit,
    same_names(
        Likelihood,
        "names sandwich origin",
        spec=same_names(Specification, "loglik constraints optimizer tol max_iter"),
        layout=same_names(Layout, "structure shapes"),
    ),
    ("maximum", "sample"),
)


class SampleLeftOut(Sample):
    def counts(self) -> tuple[Array, Array, Array]:
        raise DataError(LEFT_OUT)


class Loglik(NamedTuple):
    program: Staged | Absent


def _trace(function: Any, structure: Structure, shapes: tuple, row: Structure, types: tuple) -> Staged:
    """`types` has the shape and dtype of the flat parameters, and then of each value of a row."""
    flat, *values = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types)
    of_flat = partial(_of_flat, function, Layout(structure.treedef, shapes), row.treedef)
    with allowing(flat.dtype), wrong_arguments("loglik", _ADVICE):
        return stage("loglik", of_flat, flat, tuple(values))[0]


def _write_loglik(loglik: Loglik) -> Fields:
    program = loglik.program
    if isinstance(program, Absent):
        arguments = program.arguments
    else:
        _, of_flat, _, types, _ = program._recipe
        layout, row = of_flat.args[1:]
        structures = {"structure": Structure(layout.structure, "init"), "row": Structure(row, "row")}
        arguments = structures | {"shapes": layout.shapes, "types": types}
    return {"function": traced_alike("loglik", program, partial(_trace, **arguments)), **arguments}


def _read_loglik(function: Any, **arguments: Any) -> Loglik:
    if isinstance(function, Absent):
        function.arguments = arguments
        return Loglik(function)
    return Loglik(_trace(function, **arguments))


def _sources(fit: MLEFit) -> Sources:
    return {"meat": "_meat"} if fit._static.sandwich else {}


def _write_fit(fit: MLEFit) -> Fields:
    fields = fields_of(_FIT, fit)
    return fields | {
        "loglik": Loglik(fields["loglik"]),
        "structure": Structure(fields["structure"], "init"),
        "constraints": tuple(_CONSTRAINTS[kind] for kind in fields["constraints"]),
        "totals": recalled(fit),
    }


def _for_file(fit: MLEFit, keeps_rows: bool) -> Fields:
    totals = {"totals": work_out(fit, _sources(fit))}
    if keeps_rows:
        return totals
    # What the likelihood closed over inside a trace may have a value for each row.
    return totals | {"sample": SampleLeftOut(*jax.tree.map(blank, fit._arrays[1])), "origin": None}


def _read_fit(loglik: Loglik, structure: Structure, constraints: tuple, totals: Totals | None, **fields: Any) -> MLEFit:
    codes = {name: kind for kind, name in _CONSTRAINTS.items()}
    fields |= {"loglik": loglik.program, "structure": structure.treedef}
    fit = put_together(_FIT, fields | {"constraints": tuple(codes[name] for name in constraints)})
    if isinstance(loglik.program, Absent) or isinstance(fields["sample"], SampleLeftOut):
        return recall(fit, _sources(fit), totals)
    if totals is not None:
        host = fit._on_host
        check_reproduces("loglik", host._for_each(_total), host.loglik, host._solution.point.dtype)
    return fit


def _total(spec: Specification, sample: Sample, found: Maximum) -> Array:
    _, weights, freq = sample.counts()
    return jnp.where(freq > 0, weights * freq * row_logliks(spec, sample, found.point), 0).sum()


KINDS = (
    Kind("likelihood_fit", MLEFit, _write_fit, _read_fit, _for_file, is_result=True),
    Kind("loglik", Loglik, _write_loglik, _read_loglik, is_shared=True),
    pictured("maximum", same_names(Maximum, "point root flat edge loglik nobs n_missing status n_iter")),
    pictured("sample", _SAMPLE),
    Kind("sample_left_out", SampleLeftOut, partial(fields_of, _SAMPLE), SampleLeftOut),
)
