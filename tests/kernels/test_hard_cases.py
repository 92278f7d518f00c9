"""Seeded problems with adversarial rounding and conditioning; see `tests.support.hard_cases`."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from tests.support.hard_cases import FIRST_EXTRA_KERNEL_SEED, check_case, make_case


def parametrize_seeds(quick, slow):
    slow_seeds = [pytest.param(seed, marks=pytest.mark.slow) for seed in slow]
    return pytest.mark.parametrize("seed", [*quick, *slow_seeds])


# Seed 23 takes half a minute.
@parametrize_seeds(quick=range(12), slow=[seed for seed in range(12, 60) if seed != 23])
def test_hard_cases(seed):
    """`python -m tests.support.hard_cases 0 2000` checks many more."""
    assert check_case(make_case(seed))


@parametrize_seeds(quick=range(4), slow=range(4, 8))
def test_hard_cases_of_the_extra_kernels(seed):
    assert check_case(make_case(FIRST_EXTRA_KERNEL_SEED + seed)) == "solved"


@parametrize_seeds(quick=[181, 628], slow=[1439, 1611])
def test_a_saturated_sigmoid_kernel_does_not_stall(seed):
    assert check_case(make_case(seed)) == "solved"


def test_the_tanimoto_kernel_of_rows_with_large_norms_does_not_stall():
    assert check_case(make_case(FIRST_EXTRA_KERNEL_SEED + 77)) == "solved"


@pytest.mark.slow  # `tests/solver/test_newton.py` has a small case
@pytest.mark.parametrize("seed", [223, 398, 1938])
def test_nu_svr_with_a_zero_width_tube_is_solved(seed):
    assert check_case(make_case(seed)) == "solved"


def test_nu_svc_with_a_thin_margin_predicts_within_half_of_tol():
    assert check_case(make_case(1307)) == "solved"


def test_newton_steps_preserve_the_equality_constraint_beyond_float64_precision():
    case = make_case(1254)
    with pytest.warns(ConvergenceWarning, match="stalled"):
        coef = case.model.fit(case.X, case.y).dual_coef_
    assert abs(coef.sum()) < 1e-9 * np.abs(coef).sum()
