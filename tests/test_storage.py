import copy
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from support import close

import jaxstat as js

SURVEY = js.datasets.election()
X, y = SURVEY[["age", "income"]].to_numpy(float), SURVEY.tv_news.to_numpy(float)


def logit():
    return js.glm("vote ~ age + C(education)", SURVEY, family="binomial")


def with_lambda():
    decades = lambda years: years / 10  # noqa: E731, F841
    return js.lm("income ~ decades(age)", SURVEY)


RESULTS = dict(
    with_lambda=with_lambda,
    single=lambda: js.glm("tv_news ~ age", SURVEY, family="poisson", dtype="float32"),
    on_device=lambda: js.pca(jnp.asarray(X)),
    quantile=lambda: js.quantreg("income ~ age", SURVEY),
    contrast=lambda: logit().contrast("age"),
    region=lambda: logit().region(["Intercept", "age"]),
    classifier=lambda: js.classifier(logit()),
    folds=lambda: js.cross_validate(logit(), seed=0),
    manova=lambda: js.compare(js.mlm("age + income ~ 1", SURVEY), js.mlm("age + income ~ vote", SURVEY)),
    kmeans=lambda: js.kmeans(X, 2, seed=jax.random.key(0)),
    tree=lambda: js.hclust(X[:20]),
    predictor=lambda: js.linear_predictor(X.mean(0), np.cov(X.T)),
    family=lambda: js.glm("tv_news ~ age", SURVEY, family=js.Family(lambda e, y: y * e - jnp.exp(e), mean=jnp.exp)),
    mle=lambda: js.mle(lambda p, y: y * p["a"] - jnp.exp(p["a"]), {"a": 1.0}, y, optimizer=optax.sgd(0.1), cov="HC0"),
)


@pytest.mark.parametrize("name", RESULTS)
def test_results_survive_pickle_and_copy(name):
    result = RESULTS[name]()
    for twin in (pickle.loads(pickle.dumps(result)), copy.copy(result), copy.deepcopy(result)):
        assert type(twin) is type(result) and str(twin) == str(result)


def run(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables).stdout


def test_a_users_likelihood_works_in_another_process(tmp_path):
    rate = np.array(2.0)
    fit = js.glm("tv_news ~ age", SURVEY, family=js.Family(lambda e, y: y * e - rate * jnp.exp(e), mean=jnp.exp))
    (tmp_path / "fit").write_bytes(pickle.dumps(fit))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).predict({'age': [30]})[0])"
    close(float(run(script, tmp_path / "fit")), fit.predict({"age": [30]})[0])
    rate = np.array(3.0)
    with pytest.raises(pickle.PicklingError, match="changed since the fit"):
        pickle.dumps(fit)


FIRST_ANALYSIS = """
import sys, jax, matplotlib
matplotlib.use("Agg")
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
import jaxstat as js
if sys.argv[1:]:
    jax.numpy.ones(1).block_until_ready()
    js.enable_cache(sys.argv[1])
    events.clear()
d = js.datasets.election()
for formula in ("vote ~ age", "vote ~ age * income + C(education)"):
    fit = js.glm(formula, d, family="binomial")
    str(fit), fit.confint(), fit.predict(d[:5]), fit.interval(d[:5]), js.plot.diagnostics(fit)
print(*(sum(event.endswith(end) for event in events) for end in ("backend_compile_duration", "cache_hits")))
"""


def test_a_first_analysis_compiles_three_times_and_the_disk_cache_is_opt_in(tmp_path):
    assert run(FIRST_ANALYSIS, HOME=str(tmp_path), MPLCONFIGDIR=matplotlib.get_cachedir()).split() == ["3", "0"]
    assert not list(tmp_path.rglob("jax*"))
    first, second = (int(run(FIRST_ANALYSIS, tmp_path / "cache").split()[1]) for _ in range(2))
    assert first < second == 3
