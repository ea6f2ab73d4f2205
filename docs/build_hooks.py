"""For MkDocs: the README is the first page, and a result's lazy numbers are listed as the properties that they are."""

from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent

griffe.stdlib_decorators["jaxstat.results.base.derived"] = {"property"}


def on_files(files, config):
    readme = (ROOT / "README.md").read_text("utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    files.append(File.generated(config, "LICENSE", abs_src_path=str(ROOT / "LICENSE")))
    return files
