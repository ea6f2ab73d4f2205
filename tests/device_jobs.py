"""Run in a process of its own, on some virtual CPU devices: `device_jobs.py OUTPUT DEVICES [PORT RANK]`."""

import pickle
import sys
import warnings
import zlib
from collections import defaultdict
from functools import partial

import jax
import numpy as np

output, count, *hosts = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(count))
if hosts:
    from jax._src.lib import _jax

    # JAX has no public way to keep Gloo on the loopback address.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{hosts[0]}"
    jax.distributed.initialize(
        address, 2, int(hosts[1]), cluster_detection_method="deactivate", coordinator_bind_address=address
    )

import jaxstat as js  # noqa: E402
from jaxstat.engine import devices  # noqa: E402

warnings.simplefilter("ignore", js.FitWarning)
rng = np.random.default_rng(0)
X, tall = rng.normal(size=(200, 2)), rng.normal(size=(140_001, 4)) + 5
Y, counts = rng.poisson(np.exp(0.3 * X[:, 0]), (203, 200)).astype(float), rng.poisson(np.exp(0.1 * tall[:, 0]))
Y[7], Y[9, 3], tall[-1, 0] = 0, np.nan, np.nan
G = rng.normal(size=(200, 401))
fit, line = js.glm(X, Y[0], family="poisson"), js.lm(X, Y[0])


FIXED = jax.random.key(5)


def generate(key):
    return jax.random.normal(key, (12, 2)) + jax.random.normal(FIXED, (12, 2))


def table(result):
    return result.table().select_dtypes("number").to_numpy(float)


JOBS = dict(
    batch=lambda: table(js.glm(X, Y, family="poisson")),
    tall=lambda: table(js.glm(tall, counts, family="poisson")),
    bootstrap=lambda: js.bootstrap(line, 301, seed=1).draws,
    screen=lambda: table(js.screen(fit, G)),
    lm_screen=lambda: table(js.screen(line, G)),
    simulate=lambda: js.simulate(generate, lambda d: js.pca(d).variances, 333, seed=2, checkpoint=output[:-1]).coef,
)
found, shares = {}, defaultdict(dict)


def note_shares(kernel, static, own, *rest, run=devices.run_sharded):
    for part in jax.tree.leaves(own)[0].addressable_shards:
        shares[job].setdefault(part.device.id, set()).add(zlib.crc32(np.array(part.data).tobytes()))
    return run(kernel, static, own, *rest)


devices.run_sharded = sys.modules["jaxstat.engine.sharded"].run_sharded = note_shares
for job, call in JOBS.items():
    found[job] = call()
job = "others"
extra = {}
if hosts:
    extra["seed"] = js.bootstrap(line, 301).seed
    extra["own data"] = js.lm(X, Y[10:] + int(hosts[1])).coef
elif int(count) > 1:
    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    spread = js.glm(*jax.device_put((tall[:-1], counts[:-1]), rows), family="poisson")
    last = js.lm(X, jax.device_put(Y, jax.devices()[3]))
    extra["stayed"] = isinstance(spread._arrays[1].X, jax.Array) and spread._arrays[1].X.sharding.num_devices == 4
    extra["homes"] = {device.id for array in (last.coef, last[2].r2, last.confint()) for device in array.devices()}
    committed = jax.device_put((X, Y[0]), jax.devices()[2])
    extra["firth"] = table(js.glm(*committed, family="poisson", firth=True, dtype="float32"))
    extra["aliased"] = table(js.lm(committed[0][:, [0, 1, 0]], committed[1]))
    extra["spread"], extra["last"] = table(spread), table(last)
    extra["traced"] = np.asarray(jax.jit(lambda *data: js.pca(*data).variances)(jax.device_put(tall[:-1], rows)))
    extra["screen"] = table(js.screen(line, jax.numpy.asarray(G)))
    extra["pca"] = np.asarray(js.pca(jax.device_put(tall[:-1], rows)).variances)
else:
    extra = dict(own=js.lm(X, Y[10:]).coef, last=table(js.lm(X, Y)), pca=js.pca(tall[:-1]).variances)
    extra["firth"] = table(js.glm(X, Y[0], family="poisson", firth=True, dtype="float32"))
    extra["aliased"] = table(js.lm(X[:, [0, 1, 0]], Y[0]))
with open(output, "wb") as file:
    pickle.dump((found, dict(shares), extra), file)
