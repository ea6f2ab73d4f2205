"""Fit a logistic regression to the 1996 US election survey, bootstrap it, and fit thousands of models at once."""

import time

import numpy as np

import jaxstat as js


def timed(title, work):
    """Run `work` twice: the first call includes compilation."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    print(f"== {title}: {seconds[0]:.3f} s at first, then {seconds[1]:.3f} s\n\n{result}\n")
    return result


survey = js.datasets.election()
predictors = "self_lr + age + education + income"

fit = timed("One fit", lambda: js.glm(f"vote ~ {predictors}", survey, family="binomial"))

timed("10,000 bootstrap replicates", lambda: js.bootstrap(fit, 10_000, seed=1))

shuffled = np.random.default_rng(1).permuted(np.tile(survey["vote"], (5000, 1)), axis=1)
batch = timed("5,000 fits to shuffled votes", lambda: js.glm(f"~ {predictors}", survey, y=shuffled, family="binomial"))
print(f"With the votes shuffled, {np.mean(batch.pvalue[:, 1:] < 0.05):.1%} of the slopes have p < 0.05.")
