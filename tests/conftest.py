import jax
import matplotlib.pyplot as plt
import pytest

plt.switch_backend("Agg")

# These files run for longer than they compile, so their machine code is always optimised.
OPTIMISED = ("batches", "bootstrap", "devices", "large", "regression", "simulation", "single_precision", "streaming")


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="compile sooner, to code that rounds unlike the users' own"
    )


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True, scope="module")
def compiled_code(request):
    runs_long = request.module.__name__.removeprefix("test_") in OPTIMISED
    jax.config.update("jax_disable_most_optimizations", request.config.getoption("--quick-compile") and not runs_long)
    yield
    jax.clear_caches()
