"""JAX's disk cache of compiled code."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def enable_cache(directory: str | os.PathLike = "~/.cache/jaxstat") -> Path:
    """Keep compiled code on disk, so that later processes that make this call need not compile it again.

    It holds for every JAX function in this process. Whoever can write to `directory` can run code as you, so use one
    of your own. It may be deleted at any time.
    """
    path = Path(directory).expanduser().resolve()
    path.mkdir(0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(path))
    # Most of the kernels take under the second that JAX asks for by default.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    return path
