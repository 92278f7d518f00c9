"""Example counts for Hypothesis tests: few in the default run, and many under the marker `slow`."""

import pytest


def parametrize_example_count(quick, full):
    return pytest.mark.parametrize(
        "example_count", [quick, pytest.param(full, marks=pytest.mark.slow)]
    )
