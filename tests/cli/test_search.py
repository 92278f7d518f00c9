import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import SVC

from gpusmo import load
from tests.support.command import run_for_error, run_for_json, run_successfully, write_csv
from tests.support.samples import make_blobs, make_task

X, y = make_blobs(150, 3, spread=2)


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("classes.npz", X=X, y=y)
    np.savez("values.npz", **dict(zip("Xy", make_task("SVR", 150), strict=True)))


def test_the_best_candidate_matches_grid_search_cv_and_is_saved(tmp_path):
    result = run_for_json(
        "search classes.npz -C 0.1,3 --gamma 0.03,2 --folds 3 --seed 7 -o m --plot m.png"
    )
    folds = StratifiedKFold(3, shuffle=True, random_state=7)
    expected = GridSearchCV(SVC(), {"C": [0.1, 3], "gamma": [0.03, 2]}, cv=folds).fit(X, y)
    assert result["best_params"] == expected.best_params_
    assert result["best_score"] == pytest.approx(expected.best_score_)
    np.testing.assert_array_equal(load("m").predict(X), expected.predict(X))
    assert (tmp_path / "m.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("gamma", "best"), [(2, "rbf"), (1000, "linear")])
def test_several_kernels(gamma, best):
    rows, labels = make_moons(100, noise=0.1, random_state=0)
    np.savez("moons.npz", X=rows, y=labels)
    command = f"search moons.npz --kernel linear,rbf -C 10 --gamma {gamma},1e4 --folds 2 -o m"
    result, folds = run_for_json(command), StratifiedKFold(2, shuffle=True, random_state=0)
    grid = [{"kernel": ["linear"]}, {"kernel": ["rbf"], "gamma": [gamma, 1e4]}]
    expected = GridSearchCV(SVC(C=10), grid, cv=folds).fit(rows, labels)
    assert result["best_params"] == {"C": 10} | expected.best_params_
    assert (result["best_score"], load("m").kernel) == (pytest.approx(expected.best_score_), best)
    table = run_successfully(command).out.splitlines()
    assert [row.split()[1:3] for row in table[:2]] == [["gamma", "kernel"], ["-", "linear"]]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("classes.npz --type nu-svc --nu 0.3,0.6", {"gamma", "nu"}),
        ("values.npz --type nu-svr -C 1,10", {"C", "gamma", "nu"}),
    ],
)
def test_the_train_command_reproduces_a_search_over_nu(arguments, names):
    result = run_for_json(f"search {arguments} --gamma 0.3 --folds 2 -o m")
    assert result["best_params"].keys() == names
    assert load("m").nu == result["best_params"]["nu"]
    trained = run_for_json(result["train_command"].removeprefix("gpusmo "))
    assert trained["cv_score"] == pytest.approx(result["best_score"], abs=1e-3)


def test_the_score_table_and_the_grid_edge_warning():
    result = run_successfully(
        "search values.npz --type svr -C 0.001,0.01,0.1 --sigma 2 --epsilon 0.1,0.3"
    )
    table = result.out.split("\n\n")[0].splitlines()
    assert table[0].split() == ["C", "epsilon", "gamma", "r2"]
    assert [row.split()[0] for row in table if row.endswith("best")] == ["0.1"]
    assert len(table) == 7
    assert "edge of the grid: C=0.1 is the largest" in result.err


def test_the_table_and_the_edge_warning_are_in_units_of_the_standardised_target():
    write_csv("t.csv", a=X[:, 0], target=1e4 * X[:, 0])
    result = run_successfully("search t.csv --type svr -C 0.001,0.01,0.1 --gamma 1 --folds 2")
    table = result.out.split("\n\n")[0].splitlines()
    assert [row.split()[0] for row in table] == ["C", "0.001", "0.01", "0.1"]
    assert result.err.count("edge of the grid") == 1
    assert "C=0.1 is the largest" in result.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-C 1,x", "-C must be numbers"),
        ("-C 1,0", "'C'"),
        ("--epsilon 1", "does not apply"),
        ("--type one-class", "not one-class"),
        ("--nu 0.1", "--nu does not apply to c-svc"),
        ("--type nu-svc -C 1", "-C does not apply to nu-svc"),
        ("--type nu-svc --nu 0.1,2", "'nu'"),
        ("--scoring best", "not a scikit-learn scorer"),
        ("--scoring neg_log_loss", "--probability"),
        ("--scoring f1", "--positive"),
        ("--folds 200", "--folds 200"),
        ("--kernel linear --gamma 1", "no gamma"),
        ("--kernel linear,cubic", "got 'cubic'"),
        ("--kernel linear,precomputed", "Give it alone"),
        ("--scheduler nothing://127.0.0.1:1", "nothing"),
    ],
)
def test_bad_options(options, cause):
    assert cause in run_for_error(f"search classes.npz {options}")
