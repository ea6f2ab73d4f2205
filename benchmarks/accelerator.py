"""The three batch workloads at many times their size, beside glmax on the same device: for a GPU."""

import argparse
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxstat as js
from benchmarks import peers
from benchmarks.harness import Call, agree, duration, first_call, warm_seconds
from benchmarks.workloads import count_data, glm, logit_data, same_spread

type Calls = Iterator[tuple[str, Call]]


def bootstrap(rng: np.random.Generator, times: int) -> Calls:
    (X, y), reps = logit_data(rng, 5000, 20), 2000 * times
    yield "jaxstat", lambda: js.bootstrap(js.glm(X, y, family="binomial"), reps, seed=1).draws
    yield "glmax", peers.glmax_bootstrap(X, y, reps, 2000)


def _batch(family: str, X: np.ndarray, Y: np.ndarray, block: int) -> Calls:
    yield "jaxstat, from NumPy", partial(glm, family, X, Y)
    resident = jax.block_until_ready(jax.device_put((X, Y)))
    yield "jaxstat, on the device", lambda: jax.device_get(glm(family, *resident))
    resident = None  # The peer needs the room for its own copy.
    yield "glmax", peers.glmax(family, X, Y, block)


def responses(rng: np.random.Generator, times: int) -> Calls:
    X, Y = count_data(rng, 5000, 2000, 10)
    return _batch("poisson", X, np.tile(Y.astype(float), (times, 1)), 5000)


def datasets(rng: np.random.Generator, times: int) -> Calls:
    X, Y = logit_data(rng, 20_000, 200, 5)
    return _batch("binomial", np.tile(X, (times, 1, 1)), np.tile(Y, (times, 1)), 20_000 * min(times, 5))


def main() -> None:
    workloads = {build.__name__: build for build in (bootstrap, responses, datasets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"by default all of {', '.join(workloads)}")
    parser.add_argument("--times", type=int, default=100, help="multiply each batch by this")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name in args.names or workloads:
        ours = None
        for who, call in workloads[name](np.random.default_rng(0), args.times):
            answer, first, _ = first_call(call)
            if ours is None:
                ours = answer
            else:
                (same_spread if name == "bootstrap" else agree)(ours, answer)
            print(
                f"{name:<10} {who:<24} first {duration(first):>9}  warm {duration(warm_seconds(call)):>9}", flush=True
            )


if __name__ == "__main__":
    main()
