"""A study's progress in a file: a NumPy archive of plain arrays with a JSON header. The manual has the format."""

import glob
import hashlib
import io
import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.engine.hosts import from_first_host, hosts_agree
from jaxstat.errors import DataError
from jaxstat.files import read_path, replacing
from jaxstat.simulation.outcomes import Outcome

FORMAT, VERSION = "jaxstat-simulation", 1
_LEAST_INTERVAL = 0.5
"""Seconds between writes. Writing also takes at most a twentieth of the time."""
_FIELDS = ("seed", "key", "study", "code", "environment", "done")


class Progress(NamedTuple):
    header: dict[str, Any]
    outcomes: list[list[Outcome]]
    """For each setting and method: the replicates that are done."""


class Checkpoint:
    """Of processes that name one path, the first alone touches the file."""

    def __init__(self, path: Any) -> None:
        self.path, self._due, self._stamp = read_path(path, "checkpoint"), 0.0, None
        self._is_shared = hosts_agree(os.fspath(path))
        self._is_own = not (self._is_shared and jax.process_index())

    def refuse(self, cause: str) -> DataError:
        return DataError(
            f"the checkpoint '{self.path}' {cause}. It was left as it is: choose another path, or delete it"
        )

    def read(self) -> Progress | None:
        self._stamp = self._current_stamp()
        data = b"+" + self.path.read_bytes() if self._stamp and self._is_own else b""
        data = from_first_host(data) if self._is_shared else data
        if not data:
            return None
        try:
            with np.load(io.BytesIO(data[1:]), allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                is_newer = header["format"] == FORMAT and header["version"] > VERSION
                progress = None if is_newer else _parse(header, archive)
        except Exception as error:  # The readers of zip, NumPy and JSON each fail in several ways.
            raise self.refuse(f"is damaged, or is not a checkpoint ({type(error).__name__})") from error
        if progress is None:
            raise self.refuse(f"has format version {header['version']}, which needs a newer jaxstat")
        return progress

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, progress: Progress) -> None:
        if not self._is_own:
            return
        began = time.monotonic()
        arrays: dict[str, Any] = {}
        for s, setting in enumerate(progress.outcomes):
            for m, outcome in enumerate(setting):
                arrays |= {f"{field}_{s}_{m}": values for field, values in outcome._asdict().items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A run that was killed as it wrote has left its draft behind.
        for stale in self.path.parent.glob(f".{glob.escape(self.path.name)}.*.partial") if not self._due else ():
            stale.unlink(missing_ok=True)
        with replacing(self.path) as file:
            np.savez(file, header=json.dumps({"format": FORMAT, "version": VERSION, **progress.header}), **arrays)
            if self._current_stamp() not in (None, self._stamp):
                raise self.refuse("was written by another run meanwhile")
        self._stamp = self._current_stamp()
        self._due = time.monotonic() + max(_LEAST_INTERVAL, 20 * (time.monotonic() - began))

    def _current_stamp(self) -> Any:
        found = self.path.stat() if self.path.exists() else None
        return found and (found.st_ino, found.st_mtime_ns, found.st_size)


def _parse(header: dict[str, Any], archive: Any) -> Progress:
    """The archive checks each array against its CRC as it is read."""
    methods = range(len(header["study"]["methods"]))
    outcomes = [
        [Outcome(*(archive[f"{field}_{s}_{m}"] for field in Outcome._fields)) for m in methods]
        for s in range(len(header["study"]["settings"]))
    ]
    lengths = [{len(field) for outcome in setting for field in outcome} for setting in outcomes]
    if header["format"] != FORMAT or header["version"] != VERSION or lengths != [{done} for done in header["done"]]:
        raise ValueError
    return Progress({field: header[field] for field in _FIELDS}, outcomes)


def environment() -> str:
    """All but the user's code that shapes a traced program."""
    return f"jax {jax.__version__}, jaxstat {_source_digest()}"


@cache
def _source_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
