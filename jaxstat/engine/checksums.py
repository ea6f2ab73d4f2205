"""A quick digest of a large array. Stored results hold these numbers, so they must not change."""

import zlib

import numpy as np

from jaxstat.engine.blocks import run_blocks, spans

_WIDTH = 1021


def checksum(array: np.ndarray) -> int:
    """Sums of the bits by position, so that moving values changes it as surely as editing them."""
    array = array.T if array.flags.f_contiguous else array

    def part(rows: slice) -> bytes:
        block, sums, left = array[rows], np.zeros(_WIDTH, np.uint64), np.zeros(0, np.uint8)
        # Rows that lie apart are copied a few at a time.
        for at in spans(len(block), len(block) if block.flags.c_contiguous else (1 << 19) // block[:1].nbytes):
            data = np.ascontiguousarray(block[at]).reshape(-1).view(np.uint8)
            data = np.concatenate([left, data]) if len(left) else data
            whole = len(data) - len(data) % (8 * _WIDTH)
            sums, left = sums + data[:whole].view(np.uint64).reshape(-1, _WIDTH).sum(0), data[whole:]
        return sums.tobytes() + left.tobytes()

    parts = spans(len(array), (1 << 24) // max(array[:1].nbytes, 1))
    return zlib.crc32(b"".join(run_blocks(part, parts, "reading")))
