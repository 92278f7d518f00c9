import io

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpusmo import SVC, SVR, OneVsRestSVC, SVCSearch, plot
from gpusmo.io.scaling import make_scaler
from gpusmo.plot.images import is_image_data
from tests.support.samples import make_blobs, make_task

matplotlib = pytest.importorskip("matplotlib")
approx = pytest.approx


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_a_single_outer_iteration_plots_its_kkt_gaps_without_changing_the_model(device):
    X, y = make_blobs(30, spread=3)
    with plot.record_gaps() as history:
        model = SVC(C=10, device=device).fit(X, y)
    ax = plot.plot_gaps(history, model.tol, classes=["_no", "yes"])
    steps, gaps = ax.lines[0].get_data()
    tol = ax.lines[1].get_ydata()[0]
    assert (len(history), steps[0], gaps[0], steps[-1]) == (2, 0, 2, model.n_iter_[0])
    assert (gaps[-1], tol, ax.get_yscale()) == (approx(model.kkt_gap_[0]), 1e-3, "log")
    assert get_texts(ax.get_legend().texts)[0] == f" _no vs yes, {steps[-1]} steps"
    np.testing.assert_array_equal(model.dual_coef_, SVC(C=10, device=device).fit(X, y).dual_coef_)
    assert len(steps) > 10


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_path_has_the_gaps_of_fits_that_stop_on_it():
    X, y = make_blobs(60, spread=3)
    with plot.record_gaps() as history:
        SVC(C=10).fit(X, y)
    (path,) = history.paths
    for steps, gap in list(zip(path.steps, path.gaps, strict=True))[1:12:3]:
        assert SVC(C=10, max_iter=steps).fit(X, y).kkt_gap_[0] == approx(gap, rel=1e-4)


@pytest.mark.parametrize("options", [{"solver": "platt", "n_jobs": 2}, {"probability": True}])
def test_each_problem_has_its_own_line(options):
    with plot.record_gaps() as history:
        model = SVC(random_state=0, **options).fit(*make_blobs(80, classes=4))
    assert history == sorted(history, key=lambda entry: entry.seconds)
    assert [path.steps[-1] for path in sorted(history.paths)] == model.n_iter_.tolist()
    ax = plot.plot_gaps(history)
    assert len(ax.lines) == 6
    assert get_texts(ax.get_legend().texts)[0] == f" slowest: {model.n_iter_.max()} steps"


def test_one_class_against_the_rest_is_named():
    with plot.record_gaps() as history:
        model = OneVsRestSVC().fit(*make_blobs(60, classes=3))
    actual = get_texts(plot.plot_gaps(history, classes="abc").get_legend().texts)
    named = zip("abc", model.n_iter_, strict=True)
    assert sorted(actual) == [f" {name} vs rest, {steps} steps" for name, steps in named]


def test_many_problems_give_a_hundred_lines():
    with plot.record_gaps() as history:
        SVC().fit(*make_blobs(80, classes=20))
    ax = plot.plot_gaps(history)
    assert (len(ax.lines), ax.get_title()) == (100, "KKT gap in training: 100 of 190 problems")


def test_a_gap_of_zero_stays_within_the_axes():
    with plot.record_gaps() as history:
        SVC(C=0.01).fit([[0], [1]], [0, 1])
    assert history[-1].gap == 0
    assert plot.plot_gaps(history).lines[0].get_ydata().min() > 0


def test_recording_ends_with_its_block():
    with plot.record_gaps() as history:
        pass
    SVC().fit(*make_blobs(20))
    with pytest.raises(ValueError, match="empty"):
        plot.plot_gaps(history)


def test_confusion_has_true_classes_in_rows():
    ax = plot.plot_confusion([8.0, 8.0, 8.0, 9.0], [8, 9, 9, 7])
    cells = {text.get_position(): text.get_text() for text in ax.texts}
    assert cells == {(1, 1): "1", (2, 1): "2", (0, 2): "1"}
    assert get_texts(ax.get_yticklabels()) == ["7", "8", "9"]


def test_a_thousand_classes_stay_legible():
    ax = plot.plot_confusion(np.arange(1000), np.arange(1000))
    assert (len(ax.texts), len(ax.get_xticks())) == (0, 30)


@pytest.mark.parametrize("layout", [np.asarray, sparse.coo_matrix])
def test_misread_shows_the_wrong_rows(layout):
    X = load_digits().data[:3]
    ax = plot.plot_misread(layout(X), [0, 1, 2], [0, 7, 2])
    np.testing.assert_array_equal(ax.images[0].get_array(), X[1].reshape(8, 8))
    assert get_texts(ax.texts) == ["1 → 7"]
    with pytest.raises(ValueError, match="shape="):
        plot.plot_misread(X[:, :60], [0, 1, 2], [0, 7, 2])


def test_embeddings_of_square_width_are_not_images():
    assert is_image_data(load_digits().data)
    assert not is_image_data(make_blobs(200, classes=5, features=256)[0])


@pytest.mark.parametrize("scaler", [StandardScaler(), make_scaler("minmax"), make_scaler("unit")])
def test_the_boundary_is_in_raw_units(scaler):
    X, y = make_blobs(60, features=2)
    frame = pd.DataFrame(100 * X + 500, columns=["width", "height"])
    model = make_pipeline(scaler, SVC(C=100, kernel="linear")).fit(frame, y)
    ax = plot.plot_boundary(model, frame[:20], y[:20])
    *_, boundary, below, above, rings = ax.collections
    assert np.asarray(rings.get_offsets()) == approx(frame.to_numpy()[model[-1].support_])
    for lines, level in [(boundary, 0), (below, -1), (above, 1)]:
        points = pd.DataFrame(lines.get_paths()[0].vertices, columns=frame.columns)
        assert model.decision_function(points) == approx(level, abs=1e-3)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("width", "height")


def test_a_boundary_needs_two_features():
    X, y = make_blobs(20)
    with pytest.raises(ValueError, match="two features"):
        plot.plot_boundary(SVC().fit(X, y), X, y)


def test_labels_stay_text():
    X, y = make_blobs(60, classes=3, features=2)
    names = [r"$\nosuch$", "_hidden", "$5 to $10"]
    y = np.array(names)[y]
    boundary = plot.plot_boundary(SVC().fit(X, y), X, y, feature_names=names)
    for ax in boundary, plot.plot_confusion(y, y):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg := io.StringIO(), format="svg")
        assert all(f">{name}<" in svg.getvalue() for name in names)


def test_predicted_against_true():
    ax = plot.plot_predicted([1, 2, 3], [1, 2, 4])
    assert ax.collections[0].get_offsets().tolist() == [[1, 1], [2, 2], [3, 4]]
    assert "R² 0.5000" in ax.get_title()
    assert "R²" not in plot.plot_predicted([2, 2], [2, 2]).get_title()


@pytest.mark.parametrize("values", [[-1, 0, 0.5, 2], [0, 0], [3, 3], [-0.3]])
def test_scores_count_every_row(values):
    outliers, inliers = plot.plot_scores(values).containers
    assert inliers.datavalues.sum() == sum(value > 0 for value in values)
    assert outliers.datavalues.sum() == sum(value <= 0 for value in values)


@pytest.mark.filterwarnings("ignore:The targets span only")
def test_a_search_shows_the_best_over_epsilon():
    grid = {"C": [10, 0.1], "gamma": ["scale", 1, 0.01], "epsilon": [0.1, 2]}
    search = GridSearchCV(SVR(), grid, cv=2).fit(*make_task("SVR", 40))
    ax = plot.plot_search(search)
    scores = search.cv_results_["mean_test_score"].reshape(2, 2, 3).max(axis=1)[::-1, ::-1]
    np.testing.assert_array_equal(ax.images[0].get_array(), scores)
    assert get_texts(ax.get_xticklabels()) == ["0.01", "1", "scale"]
    assert get_texts(ax.get_yticklabels()) == ["0.1", "10"]
    column, row = ax.patches[0].get_xy()[:4].mean(axis=0).astype(int)
    assert scores[row, column] == search.best_score_


@pytest.mark.parametrize(
    ("grid", "shape"),
    [
        ({"svc__C": [1, 10]}, (2, 1)),
        ({"svc__C": [1], "svc__gamma": [0.1, 1]}, (1, 2)),
        ({"svc__degree": [2, 3]}, (1, 1)),
        ([{"svc__C": [1, 10], "svc__kernel": ["linear"]}, {"svc__gamma": [1]}], (3, 2)),
    ],
)
def test_a_search_may_lack_an_axis(tmp_path, grid, shape):
    search = GridSearchCV(make_pipeline(SVC()), grid, cv=2).fit(*make_blobs(30))
    assert plot.plot_search(search).images[0].get_array().shape == shape
    plot.save_search_report(tmp_path / "search.png", search)
    assert (tmp_path / "search.png").read_bytes().startswith(b"\x89PNG")


def test_each_kernel_has_its_own_columns():
    params = {"kernel": ["linear", "rbf"], "class_weight": [{0: 2}]}
    search = SVCSearch([1], [1e-6], params=params, cv=2).fit(*make_blobs(40))
    ax = plot.plot_search(search)
    assert get_texts(ax.get_xticklabels()) == ["linear", "rbf 1e-06"]
    assert ax.get_title().endswith("C=1, class_weight={0: 2}, kernel=linear")


def test_a_search_with_a_fold_of_one_class_is_drawn_from_the_other_folds():
    X, y = make_blobs(150)
    y[:30] = 0
    with pytest.warns(FitFailedWarning):
        search = SVCSearch([1e-3, 10], [0.2], cv=TimeSeriesSplit(4)).fit(X, y)
    expected = np.mean([search.cv_results_[f"split{index}_test_score"][1] for index in (1, 2, 3)])
    assert plot.plot_search(search).get_title() == f"Best score {expected:.4g}\nC=10, gamma=0.2"
