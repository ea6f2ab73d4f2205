"""A confidence or prediction ellipsoid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.data.arrays import as_numbers, is_pandas
from jaxstat.data.matching import numbers_by_label
from jaxstat.engine.products import vecmat
from jaxstat.engine.spectra import orient, singular
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError
from jaxstat.inference.estimate import whiten
from jaxstat.results.base import HOST, Result, computed, derived
from jaxstat.results.tables import MAX_PRINTED_MEMBERS, Summary, member_index, number


class Region(Result):
    """With a batch, one ellipsoid for each member. One that the data do not determine is NaN and contains nothing."""

    _static: tuple[str, ...]

    @classmethod
    def of(
        cls, names: Sequence[str], center: Array, meat: Array, radius: Array, missing: Array, root: Array = None
    ) -> "Region":
        """The points within `radius` of `center`, in the metric of the covariance `root @ meat @ root.T`."""
        factor, whitener, missing = whiten(
            np.eye(len(names), dtype=center.dtype) if root is None else root, meat, missing
        )
        radius = namespace(missing, radius).where(missing, 1, radius)[..., None, None].astype(center.dtype)
        return cls(tuple(names), (center, factor * radius, whitener / radius, missing))

    @property
    def names(self) -> list[str]:
        """Of the coordinates."""
        return list(self._static)

    @derived
    def center(self) -> Array:
        """The estimate or the prediction."""
        return withhold(self._arrays[0], self._arrays[3][..., None])

    @derived
    def half_axes(self) -> Array:
        """Longest first."""
        return withhold(
            np.linalg.svdvals(self._from_ball) if self._place == HOST else self._axes[0], self._arrays[3][..., None]
        )

    @derived
    def directions(self) -> Array:
        """Of the axes, as unit columns."""
        return withhold(orient(self._axes[1]), self._arrays[3][..., None, None])

    @derived
    def _axes(self) -> tuple[Array, Array]:
        return singular(self._from_ball)

    @property
    def _from_ball(self) -> Array:
        """Maps the unit ball onto the ellipsoid, less its centre."""
        return self._arrays[1]

    @computed
    def contains(self, point: Any) -> Array:
        """Whether it holds each point. The coordinates are along the last axis, and other axes broadcast."""
        center, _, whitener, missing = self._arrays
        # The values of a region's one coordinate may come as a column, whose index labels its rows.
        is_column = len(self.names) == 1 and is_pandas(point) and point.ndim == 1 and point.name == self.names[0]
        point = (
            as_numbers(point, "point")[:, None]
            if is_column
            else numbers_by_label(point, self.names, "point", more=True)
        )
        if point.shape[-1:] != center.shape[-1:] and (point.ndim or center.shape[-1] > 1):
            raise DataError(f"point has shape {point.shape}, but the region has {center.shape[-1]} coordinates")
        return ((vecmat(point - center, whitener) ** 2).sum(-1) <= 1) & ~missing

    def table(self) -> Any:
        """By `axis`: its half-length and its direction; for a batch, by `(member, axis)`."""
        import pandas as pd

        cells = np.concatenate([self.half_axes[..., None], self.directions.mT], -1)
        index = member_index(cells.shape[:-2], pd.RangeIndex(len(self.names), name="axis"))
        return pd.DataFrame(cells.reshape(-1, cells.shape[-1]), index, ["half_length", *self.names])

    def _describe(self) -> Summary:
        q = len(self.names)
        fields = (self.center.reshape(-1, q), self.half_axes.reshape(-1, q), self.directions.reshape(-1, q, q))
        rows = []
        for center, lengths, directions in list(zip(*fields, strict=True))[:MAX_PRINTED_MEMBERS]:
            rows.append(("center", "", *map(number, center)))
            rows += [(f"axis {i}", number(lengths[i]), *map(number, directions[:, i])) for i in range(q)]
        notes = [f"The first {MAX_PRINTED_MEMBERS} members are shown"] * (len(fields[0]) > MAX_PRINTED_MEMBERS)
        return Summary("Ellipsoid", ["", "half-length", *self.names], rows, notes)
