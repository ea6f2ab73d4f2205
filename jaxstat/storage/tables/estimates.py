"""Results that hold neither rows nor functions: estimates, regions and tests."""

from jaxstat.comparison.compare import Manova
from jaxstat.inference.estimate import Estimate, Test
from jaxstat.inference.manova import MultivariateTest
from jaxstat.inference.sandwich import Meat
from jaxstat.results.inference import Estimates, Heading
from jaxstat.results.region import Region
from jaxstat.storage.kinds import pictured, pictured_result, same_names

KINDS = (
    pictured_result(
        "estimates",
        Estimates,
        same_names(Heading, "title names members"),
        same_names(Estimate, "value root df no_value fill no_error meat span noise exact blind"),
    ),
    pictured_result("region", Region, "names", ("center", "from_ball", "to_ball", "undetermined")),
    pictured("meat", same_names(Meat, "matrix undefined noise clusters blind")),
    pictured("test", same_names(Test, "stat df pvalue"), is_result=True),
    pictured("multivariate_test", same_names(MultivariateTest, "value stat df pvalue"), is_result=True),
    pictured_result("manova", Manova, None, ("wilks", "pillai", "hotelling", "roy", "bartlett")),
)
