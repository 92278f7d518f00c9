"""Marks for single cases of a parametrized test."""

import pytest


def mark_slow(*values):
    """Return a case with these argument `values` that runs only if slow tests are selected."""
    return pytest.param(*values, marks=pytest.mark.slow)
