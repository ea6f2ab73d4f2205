"""Factoring an information matrix: directly, or with repairs where it is ill-conditioned or not positive definite."""

import numpy as np

from jaxstat.backend import Array, branch, choose, namespace
from jaxstat.engine.designs import Stacked
from jaxstat.engine.linalg import condition, inverse_root
from jaxstat.engine.newton import Curvature
from jaxstat.engine.products import matvec
from jaxstat.engine.spectra import absolute_root


def _filled(information: Array, dropped: Array) -> Array:
    """A dropped column gets a diagonal entry of the others' size, which keeps the condition number."""
    if dropped is None:
        return information
    xp = namespace(information)
    size, p = information.shape[-1], dropped.shape[-1]
    typical = xp.diagonal(information, axis1=-2, axis2=-1)[..., :p].sum(-1, keepdims=True) / p
    filler = dropped * xp.where((dropped > 0).all(-1, keepdims=True), 1, xp.abs(typical))
    identity = xp.eye(p, size, dtype=information.dtype)
    return (
        information + (identity.T * filler[:, None]) @ identity
        if size > p
        else information + filler[:, None] * identity
    )


def plain_curvature(information: Array, scale: Array, dropped: Array, digits: float) -> Curvature:
    """Factor directly. The result is proper if that loses at most the share `digits` of the working precision."""
    xp = namespace(information)
    information, p = _filled(information, dropped), scale.shape[-1]
    if information.shape[-1] > p:
        # Extras have units of their own, and are scaled to weigh as much as a typical column.
        diagonal = xp.diagonal(information, axis1=-2, axis2=-1)
        own = xp.sqrt(diagonal[:, p:] / (diagonal[:, :p] / scale**2).mean(-1, keepdims=True))
        scale = xp.concatenate([xp.broadcast_to(scale, (len(own), p)), own], axis=-1)
    root = inverse_root(information)
    return Curvature(root, condition(information, root, scale) < float(np.finfo(information.dtype).eps) ** -digits)


def joint_curvature(information: Array, dropped: Array) -> Curvature:
    """For coefficients and extras together, whose Hessian is often indefinite far from the maximum."""
    plain = plain_curvature(information, namespace(dropped).ones_like(dropped), dropped, 0.75)

    def repair() -> Curvature:
        floor = float(np.finfo(information.dtype).eps) ** 0.75
        return Curvature(
            choose(plain.proper, plain.root, absolute_root(_filled(information, dropped), floor)), plain.proper
        )

    return branch(plain.proper.all(), lambda: plain, repair)


def repaired_curvature(design: Stacked, dropped: Array, penalty: Array, bend: Array, slope: Array) -> Curvature:
    """Factor `X' diag(bend) X + penalty` to a QR factorisation's accuracy; if it is not positive definite, a stand-in.

    A poorly conditioned matrix is formed again in the basis that a first, regularised factor whitens.
    """
    xp = namespace(design.columns)
    one, added = xp.ones(dropped.shape, bend.dtype), 0 if penalty is None else penalty
    plain = plain_curvature(design.information(bend) + added, one, dropped, 0.25)

    def repair() -> Curvature:
        eps = float(np.finfo(bend.dtype).eps)
        # A column that is exactly zero in a row takes none of that row's rounding.
        support = Stacked((design.columns != 0).astype(bend.dtype))
        size = support.score(xp.abs(bend) + xp.abs(slope))
        size = size + dropped * size.max(-1, keepdims=True) + np.finfo(bend.dtype).tiny ** 0.9
        floor = eps**0.85 * size[:, None] * xp.eye(dropped.shape[-1], dtype=bend.dtype)
        whitener = inverse_root(design.information(xp.abs(bend)) + added + floor)
        white = Stacked(whitener.mT @ design.columns).information(bend)
        white = white if penalty is None else white + whitener.mT @ penalty @ whitener
        second = plain_curvature(white, one, dropped, 0.6)
        root = choose(second.proper, whitener @ second.root, whitener)
        # The step must stand clear of the score's rounding, or it could be short by chance.
        noise = eps * matvec(xp.abs(root @ root.mT), support.score(xp.abs(slope) + 0 * bend))
        repaired = Curvature(root, second.proper & (noise < eps**0.4).all(-1))
        return choose(plain.proper, plain, repaired)

    return branch(plain.proper.all(), lambda: plain, repair)
