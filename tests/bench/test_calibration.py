import pytest
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

from bench import calibration
from gpusmo import SVC


@pytest.mark.slow
def test_the_temperature_meets_the_loss_targets_and_its_absence_does_not(capsys):
    X, y = load_wine(return_X_y=True)
    tables = {"wine": (scale(X), y)}
    estimator = SVC(C=10, probability=True, random_state=0, device="cpu")
    assert calibration.compare_losses(estimator, tables, split_count=1)
    assert "wine, 10" in capsys.readouterr().out
    with calibration.disable_temperature():
        assert not calibration.compare_losses(estimator, tables, split_count=1)
