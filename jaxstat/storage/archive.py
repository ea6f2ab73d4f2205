"""The file: a zip archive of one JSON document and the arrays that it names."""

import json
import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jaxstat.errors import DataError
from jaxstat.files import replacing

FORMAT, VERSION = "jaxstat-result", 1
DOCUMENT = "result.json"

_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError, tokenize.TokenError)
"""A damaged entry can claim any offset, compression or password, and an array's header can hold any text."""
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
"""What reading a document raises when it is not laid out as the format says."""


def write_archive(path: Path, document: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Entries carry no time, so that equal results give equal files."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(DOCUMENT), json.dumps(document, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                npy.write_array(entry, array, allow_pickle=False)


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                document = json.loads(archive.read(DOCUMENT))
                check_version(document, f"'{path}'")
                return document, {name: _read_array(archive, f"{name}.npy") for name in document["arrays"]}
        except DataError:
            raise
        except (*_UNREADABLE, *MALFORMED) as error:
            raise damaged(path, error) from error


def check_version(document: dict[str, Any], source: str) -> None:
    version = document["version"]
    if document["format"] != FORMAT or type(version) is not int or version < 1:
        raise ValueError("it has another format")
    if version > VERSION:
        raise DataError(f"{source} has format version {version}, which needs a newer jaxstat; this one reads {VERSION}")


def damaged(path: Path, error: Exception) -> DataError:
    return DataError(f"'{path}' is damaged, or was not written by js.save ({type(error).__name__}: {error})")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Its size is checked before memory is set aside, and its CRC when the last byte is read."""
    with archive.open(name) as entry:
        npy.read_magic(entry)
        shape, _, dtype = npy.read_array_header_1_0(entry)
        if entry.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size:
            raise ValueError(f"{name} has the wrong length")
        entry.seek(0)
        array = npy.read_array(entry, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)
