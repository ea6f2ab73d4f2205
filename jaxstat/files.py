"""Writing a file so that a failure leaves the old one as it was."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from jaxstat.errors import DataError


def read_path(path: Any, argument: str) -> Path:
    """Where the file lies, behind any link."""
    if not isinstance(path, (str, os.PathLike)):
        raise DataError(f"{argument} must be a file's path; got a {type(path).__name__}")
    found = Path(os.path.realpath(Path(path).expanduser()))
    if found.exists() and not found.is_file():
        raise DataError(f"the {argument} '{found}' is a {'folder' if found.is_dir() else 'device'}; give a file's path")
    return found


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft beside `path`, which takes its place and its permissions once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
