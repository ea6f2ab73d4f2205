"""Hashes of a large array, one for each block along its first axis, so that a part can be checked by itself."""

import numpy as np
from xxhash import xxh3_64

from jaxstat.engine.blocks import run_blocks, spans

_BLOCK_BYTES = 1 << 18
_BYTES_PER_TASK = 1 << 24
_LEAST_RUN = 32
"""Where the first axis runs fastest in memory, a block has this many entries of it, to read whole cache lines."""


def block_length(array: np.ndarray) -> int:
    return max(_BLOCK_BYTES // max(array[:1].nbytes, 1), _LEAST_RUN if _runs_fastest(array) else 1)


def digests(array: np.ndarray, blocks: np.ndarray | None = None) -> np.ndarray:
    """Of the blocks at these positions, or of all."""
    length = block_length(array)
    if blocks is None and len(array) <= length:
        return np.array([_digest(array)], np.uint64)
    starts = range(0, len(array), length) if blocks is None else (blocks * length).tolist()

    def of_some(at: slice) -> list[int]:
        return [_digest(array[start : start + length]) for start in starts[at]]

    tasks = spans(len(starts), _BYTES_PER_TASK // max(array[:length].nbytes, 1))
    return np.array([value for part in run_blocks(of_some, tasks, "reading") for value in part], np.uint64)


def _runs_fastest(array: np.ndarray) -> bool:
    return abs(array.strides[0]) < abs(array.strides[-1])


def _digest(block: np.ndarray) -> int:
    block, running = block.T if _runs_fastest(block) else block, xxh3_64()
    # Values that lie apart are copied a few at a time.
    step = len(block) if block.flags.c_contiguous else _BLOCK_BYTES // max(block[:1].nbytes, 1)
    for at in spans(len(block), step):
        running.update(np.ascontiguousarray(block[at]).reshape(-1).view(np.uint8).data)
    return running.intdigest()
