"""Write each case, and what its members give, to a folder beside this file. Files that exist are left as they are.

From `tests`, with the jaxstat that is to write them first on the path:

    python -m stored.generate pickles     # commit 8447855, on Python 3.11
    python -m stored.generate version1
"""

import gzip
import json
import pickle
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
from stored.cases import CASES, generate
from stored.members import new_rows, observe

import jaxstat as js

folder = Path(__file__).parent / sys.argv[1]
folder.mkdir(exist_ok=True)
warnings.simplefilter("ignore", js.FitWarning)
for name, make in CASES.items():
    values = folder / f"{name}.json.gz"
    if values.exists():
        continue
    result = make()
    if folder.name == "pickles":
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(result))
    else:
        js.save(result, folder / f"{name}.jaxstat")
    values.write_bytes(gzip.compress(json.dumps(observe(result, new_rows(name))).encode(), mtime=0))

checkpoint = folder / "checkpoint.npz"
if folder.name == "pickles" and not checkpoint.exists():
    js.simulate(generate, jnp.mean, 16, truth=0, seed=14, checkpoint=checkpoint)
