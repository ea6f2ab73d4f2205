import os

import jax
import matplotlib.pyplot as plt
import pytest

plt.switch_backend("Agg")

# On JAX 0.10 this halves the time spent compiling. The conformance cases run without it.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"

# These spend their time compiling large programs for a few rows, so machine code is not optimised for them.
COMPILE_BOUND = (
    "transforms",
    "families",
    "mle",
    "multiple",
    "linear_model",
    "inference",
    "quantile",
    "docs",
    "hard_fits",
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True, scope="module")
def compiled_code(request):
    jax.config.update("jax_disable_most_optimizations", request.module.__name__.removeprefix("test_") in COMPILE_BOUND)
    yield
    jax.clear_caches()
