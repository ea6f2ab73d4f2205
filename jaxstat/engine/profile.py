"""Profile-likelihood limits: how far a function of the point can move before the maximum falls by a set amount."""

from typing import NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, choose, namespace, while_loop
from jaxstat.engine.basis import with_tail
from jaxstat.engine.blocks import run_blocks, spans
from jaxstat.engine.careful import careful_likelihood, prepare
from jaxstat.engine.firth import Penalised
from jaxstat.engine.gaps import coefficient_rows
from jaxstat.engine.kernels import host_block_size
from jaxstat.engine.newton import Curvature, Evaluation, Objective, Policy, newton
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.engine.products import matvec, vecmat

_MAX_ROUNDS = 60


class _Held(NamedTuple):
    """An objective whose Newton steps leave `row @ point` as it is."""

    objective: Objective
    row: Array
    dispersion: Array

    @property
    def has_value(self) -> bool:
        return True

    def evaluate(self, point: Array, with_curvature: bool) -> Evaluation:
        at = self.objective.evaluate(point, True)
        assert at.curvature is not None
        root = at.curvature.root
        along = vecmat(self.row, root)
        root = root - matvec(root, along)[..., None] * (along / (along * along).sum(-1, keepdims=True))[:, None]
        return at._replace(curvature=Curvature(root, at.curvature.proper | True))

    def measure(self, point: Array, step: Array, slope: Array, reference: Array) -> tuple[Array, Array]:
        return (slope / self.dispersion) ** 0.5, self.objective.measure(point, step, slope, reference)[1]


class _Position(NamedTuple):
    """A maximum with `side * row @ point` held at `distance`."""

    point: Array
    distance: Array
    tangent: Array
    """The change of the point for a unit of distance."""
    proposal: Array
    """The change of distance that should reach the limit."""


def profile_limit(
    objective: Objective, top: Array, start: Array, row: Array, critical: Array, dispersion: Array, wanted: Array
) -> Array:
    """For each member, the largest `row @ point` whose signed root deviance from the point `top` is `critical`.

    It is infinite if the likelihood never falls so far, and NaN if a search fails or is not `wanted`.
    """
    xp = namespace(start, row)
    held, peak = _Held(objective, row, dispersion), objective.evaluate(top, True).value
    eps = float(np.finfo(start.dtype).eps)

    def advance(state: tuple) -> tuple:
        count, here, low, high, result, searching = state
        target = here.distance + here.proposal
        target = xp.where(
            (target > low) & (target < high),
            target,
            (xp.maximum(low, here.distance - xp.abs(here.proposal)) + high) / 2,
        )
        trial = here.point + here.tangent * (target - here.distance)[:, None]
        end = newton(held, trial, Policy(eps**0.3, xp.where(searching, 100, 0), persistent=True))
        at = objective.evaluate(end.point, True)
        assert at.curvature is not None
        along = vecmat(row, at.curvature.root)
        variance = (along * along).sum(-1)
        tangent = matvec(at.curvature.root, along) / variance[:, None]
        signed = xp.sqrt(xp.maximum(2 * (peak - at.value) / dispersion, 0))
        error, fall = xp.sqrt(variance * dispersion), -(at.gradient * tangent).sum(-1) / dispersion
        proposal = (critical - signed) * xp.where((signed > 1e-3) & (fall > 0), signed / fall, error)
        proposal = xp.minimum(proposal, 8 * critical * error)
        proposal = (
            proposal
            * objective.measure(end.point, tangent * proposal[:, None], proposal**2 / variance, at.reference)[1]
        )

        # A trial outside the likelihood's domain bounds the search, like one beyond the limit.
        outside = end.n_iter == 0
        beyond = outside | (signed > critical)
        low, high = xp.where(beyond, low, target), xp.where(beyond, target, high)
        arrived = end.converged & (xp.abs(critical - signed) < eps**0.35)
        cornered = (count > 0) & (high - low < eps**0.5 * xp.abs(here.proposal))
        endless = end.converged & ~xp.isfinite(high) & (count == _MAX_ROUNDS - 1)
        found = xp.where(arrived, target + proposal, xp.where(cornered, low, xp.where(endless, xp.inf, xp.nan)))
        here = choose(end.converged, _Position(end.point, target, tangent, proposal), here)
        going = searching & xp.isnan(found) & (end.converged | (outside & (count > 0)))
        return count + 1, here, low, high, xp.where(searching, found, result), going

    distance = (row * start).sum(-1)
    zero = xp.zeros_like(distance)
    here = _Position(start, distance, xp.zeros_like(start), zero)
    first = (xp.zeros((), xp.int32), here, zero - xp.inf, zero + xp.inf, zero + xp.nan, wanted)
    return while_loop(lambda state: (state[0] < _MAX_ROUNDS) & state[-1].any(), advance, first)[4]


def profile_coefficients(
    settings: Settings, problem: Problem, solution: Solution, critical: Array, dispersion: Array, wanted: Array
) -> Array:
    """Limits `(B, p, 2)` for a block of GLM fits, where `wanted`, `(B, p, 2)`."""
    xp = namespace(solution.coef, *problem)
    count, p = solution.coef.shape
    n = problem.X.shape[-2]

    def limits(at: slice) -> Array:
        member, column, upper = np.unravel_index(np.arange(at.start, at.stop), wanted.shape)
        fit, side = jax.tree.map(lambda field: field[member], solution), (2 * upper - 1).astype(settings.dtype)
        _, rows, _, partition = prepare(settings, problem.members(member), len(member))
        basis, likelihood = partition.basis, careful_likelihood(settings.family, rows, partition)
        point = fit.coef if fit.extra is None else xp.concatenate([fit.coef, fit.extra], axis=-1)
        row = matvec(basis.transform, coefficient_rows(basis.shift)[np.arange(len(member)), column]) * side[:, None]
        row = with_tail(lambda _: row, xp.zeros_like(point), fit.coef)

        def along_separation(steps: Array) -> Array:
            moved = (
                point
                if fit.gaps is None
                else with_tail(lambda coef: coef + steps * fit.gaps.direction, point, fit.coef)
            )
            return basis.coordinates(moved, fit.shift)

        # A diverging coefficient's finite limit is sought from where the separated rows still count for something.
        diverges = False if fit.gaps is None else fit.gaps.limits[np.arange(len(member)), column, None] != 0
        top, start = along_separation(50.0), along_separation(xp.where(diverges, 3, 50).astype(settings.dtype))
        objective: Objective = Penalised(likelihood) if settings.firth else likelihood
        return side * profile_limit(
            objective, top, start, row, critical[member], dispersion[member], wanted.reshape(-1)[at]
        )

    length = count * p * 2 if xp is not np else host_block_size(n, p)
    return xp.concatenate(run_blocks(limits, spans(count * p * 2, length), "profiling")).reshape(count, p, 2)
