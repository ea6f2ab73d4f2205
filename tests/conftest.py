import os

import jax
import matplotlib.pyplot as plt
import pytest

plt.switch_backend("Agg")

# On JAX 0.10 this halves the time spent compiling. The conformance cases run without it.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"

# The other files spend their time compiling large programs for a few rows, so their machine code is not optimised.
OPTIMISED = ("batches", "bootstrap", "devices", "large", "regression", "simulation", "single_precision", "streaming")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True, scope="module")
def compiled_code(request):
    jax.config.update("jax_disable_most_optimizations", request.module.__name__.removeprefix("test_") not in OPTIMISED)
    yield
    jax.clear_caches()
