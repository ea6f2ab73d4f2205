"""The units, such as people, that the rows of a fit stand for."""

from jaxstat.backend import Array, namespace
from jaxstat.engine.problem import Problem


def row_units(data: Problem, used: Array, is_binomial: bool) -> Array:
    """How many each row stands for: its `freq`, times a binomial's trials. Precision weights count none."""
    xp = namespace(used, *data)
    units = 1.0 if data.freq is None else data.freq
    if data.trials is not None:
        units = units * xp.where(used, data.trials, 0)
    elif is_binomial and data.weights is not None:
        units = units * xp.where(used & weights_count_trials(data, used), data.weights, 1)
    return xp.where(used, units, 0)


def weights_count_trials(data: Problem, used: Array) -> Array:
    """Without `trials`, a binomial's weights do, as in R; but fractional weights of single outcomes cannot."""
    if data.trials is not None or data.weights is None:
        return False
    has_proportions = (used & (data.y % 1 != 0)).any(-1, keepdims=True)
    return has_proportions | ~(used & (data.weights % 1 != 0)).any(-1, keepdims=True)
