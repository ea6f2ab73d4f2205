"""A confidence or prediction ellipsoid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.arrays import as_numbers
from jaxstat.engine.linalg import balanced_root, orient, singular, vecmat
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError
from jaxstat.results.base import Result, computed, derived
from jaxstat.results.tables import MAX_PRINTED_MEMBERS, Summary, number


class Region(Result):
    """With a batch, one ellipsoid for each member. One that the data do not determine is NaN and contains nothing."""

    _static: tuple[str, ...]

    @classmethod
    def of(cls, names: Sequence[str], center: Array, cov: Array, radius: Array, missing: Array) -> "Region":
        """The points within `radius` of `center`, in the metric of `cov`."""
        scale, root, missing = balanced_root(cov, missing)
        xp = namespace(center, root, radius)
        scale = scale * xp.where(missing, 1, radius)[..., None].astype(scale.dtype)
        return cls(tuple(names), (center, scale, root, missing))

    @property
    def names(self) -> list[str]:
        return list(self._static)

    @derived
    def center(self) -> Array:
        return withhold(self._arrays[0], self._arrays[3][..., None])

    @derived
    def half_axes(self) -> Array:
        """Longest first."""
        return withhold(self._axes[0], self._arrays[3][..., None])

    @derived
    def directions(self) -> Array:
        """Of the axes, as unit columns."""
        return withhold(orient(self._axes[1]), self._arrays[3][..., None, None])

    @derived
    def _axes(self) -> tuple[Array, Array]:
        return singular(self._from_ball)

    @derived
    def _from_ball(self) -> Array:
        """Maps the unit ball onto the ellipsoid, less its centre."""
        _, scale, root, _ = self._arrays
        return scale[..., None] * namespace(root).linalg.inv(root).mT

    @computed
    def contains(self, point: Any) -> Array:
        """Whether it holds each point. The coordinates are along the last axis, and other axes broadcast."""
        center, scale, root, missing = self._arrays
        if hasattr(point, "keys") and set(self.names) <= set(point.keys()):
            point = np.stack([as_numbers(point[name], name) for name in self.names], axis=-1)
        point = as_numbers(point, "point")
        if point.shape[-1:] != center.shape[-1:] and (point.ndim or center.shape[-1] > 1):
            raise DataError(f"point has shape {point.shape}, but the region has {center.shape[-1]} coordinates")
        return ((vecmat((point - center) / scale, root) ** 2).sum(-1) <= 1) & ~missing

    def _describe(self) -> Summary:
        q = len(self.names)
        fields = (self.center.reshape(-1, q), self.half_axes.reshape(-1, q), self.directions.reshape(-1, q, q))
        rows = []
        for center, lengths, directions in list(zip(*fields, strict=True))[:MAX_PRINTED_MEMBERS]:
            rows.append(("center", "", *map(number, center)))
            rows += [(f"axis {i}", number(lengths[i]), *map(number, directions[:, i])) for i in range(q)]
        notes = [f"The first {MAX_PRINTED_MEMBERS} members are shown"] * (len(fields[0]) > MAX_PRINTED_MEMBERS)
        return Summary("Ellipsoid", ["", "half-length", *self.names], rows, notes)
