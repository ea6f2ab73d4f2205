"""Small public-domain data sets, as pandas frames. They are statsmodels' copies, with some columns renamed."""

from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["election", "investment", "strikes"]


def election() -> "pd.DataFrame":
    """944 respondents to the 1996 American National Election Studies. Credit: the ANES; public domain.

    Columns: `vote` (1 for Dole, 0 for Clinton), `age`, `education` (1 to 7), `income` (bracket, 1 to 24), `party`
    (0 strong Democrat to 6 strong Republican), `tv_news` (days a week), `population` (of the place, in thousands),
    and `self_lr`, `clinton_lr` and `dole_lr` (placements from 1, left, to 7, right).
    """
    return _read("election")


def investment() -> "pd.DataFrame":
    """11 US firms from 1935 to 1954. Credit: Grunfeld's thesis, as restored by Kleiber and Zeileis; public domain.

    Columns: `invest` (gross investment), `value` (market value) and `capital` (plant and equipment), at 1947 prices;
    `firm` and `year`.
    """
    return _read("investment")


def strikes() -> "pd.DataFrame":
    """62 strikes in US manufacturing. Credit: Kennan (1985), from the Bureau of Labor Statistics; public domain.

    Columns: `duration` (days) and `production` (unanticipated industrial production).
    """
    return _read("strikes")


def _read(name: str) -> "pd.DataFrame":
    import pandas as pd

    with (files(__name__) / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)
