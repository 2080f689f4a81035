"""Every one of the gate's cases under each confinement, of which the quick tests take a sample."""

import pytest

from gate import test_cases
from gate.test_cases import stage  # noqa: F401


@pytest.mark.parametrize(("stage", "case"), list(test_cases.variants(every=1)), indirect=["stage"], scope="module")
def test_case(stage, case):  # noqa: F811
    test_cases.test_case(stage, case)
