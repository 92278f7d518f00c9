import subprocess
import sys

import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer

from gpusmo import SVC, SVR, MultiOutputSVR, NuSVC, OneClassSVM, OneVsRestSVC, SVCSearch
from gpusmo.plot import check_plotting, plot_report, record_gaps, save_report
from tests.support.samples import make_blobs, make_task

matplotlib = pytest.importorskip("matplotlib")

PLANAR_X, LABELS = make_blobs(60, features=2)
DIGITS = load_digits()


@pytest.mark.parametrize(
    ("model", "X", "y", "titles"),
    [
        (SVC(), PLANAR_X, LABELS, ["Boundary", "Accuracy"]),
        pytest.param(
            NuSVC(),
            sparse.csr_matrix(PLANAR_X),
            LABELS,
            ["Boundary", "Accuracy"],
            marks=pytest.mark.slow,
        ),
        (SVC(), *make_blobs(60, classes=3), ["Accuracy"]),
        (SVC(C=0.2), DIGITS.data[:200], DIGITS.target[:200], ["Accuracy", "misread"]),
        (SVC(kernel="precomputed"), [[1, 0], [0, 1]], [0, 1], ["Accuracy"]),
        (SVR(), *make_task("SVR", 60, features=2), ["R²"]),
        pytest.param(
            OneVsRestSVC(),
            *make_blobs(60, classes=3, features=2),
            ["Boundary", "Accuracy"],
            marks=pytest.mark.slow,
        ),
        (
            OneVsRestSVC(),
            PLANAR_X,
            sparse.csr_matrix(PLANAR_X.mean(axis=0) < PLANAR_X),
            ["Mean F1"],
        ),
        (MultiOutputSVR(), PLANAR_X, PLANAR_X**2, ["Mean R²"]),
        (OneClassSVM(), PLANAR_X, None, ["Boundary", "outliers"]),
        pytest.param(OneClassSVM(), make_blobs(60)[0], None, ["outliers"], marks=pytest.mark.slow),
    ],
)
def test_the_panels_suit_the_model(tmp_path, model, X, y, titles):
    with record_gaps() as history:
        model.fit(X, y)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # which keeps text as text
        save_report(tmp_path / "fit.svg", model, X, y, history, rows="test")
    panels = (tmp_path / "fit.svg").read_text("utf-8").split('<g id="axes_')[1:]
    for title, panel in zip(["KKT gap", *titles], panels, strict=True):
        assert title in panel
        assert ("in training" if title == "KKT gap" else "test rows") in panel


@pytest.mark.parametrize("is_dataframe", [False, True])
def test_a_report_on_text(is_dataframe):
    X, y = ["cheap pills", "our lunch"] * 4, [1, 0] * 4
    vectorizer = TfidfVectorizer()
    if is_dataframe:
        X = pd.DataFrame({"text": X, "day": 1})
        vectorizer = make_column_transformer((vectorizer, "text"))
    (ax,) = plot_report(SVCSearch([1], [1], preprocessor=vectorizer, cv=2).fit(X, y), X, y)
    assert ax.get_title() == "Accuracy 1.0000 on 8 rows"


@pytest.mark.parametrize(
    ("name", "magic_bytes"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_the_suffix_selects_the_format(tmp_path, name, magic_bytes):
    save_report(tmp_path / name, SVC().fit(PLANAR_X, LABELS), PLANAR_X, LABELS)
    assert (tmp_path / name).read_bytes().startswith(magic_bytes)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.txt", "format"),
        ("a", "format"),
        ("no/a.png", "no directory"),
        ("b.png", "is a directory"),
    ],
)
def test_a_bad_path_is_rejected(tmp_path, name, cause):
    (tmp_path / "b.png").mkdir()
    with pytest.raises(ValueError, match=cause):
        check_plotting(tmp_path / name)


def test_a_missing_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ValueError, match=r"\[plot\]"):
        check_plotting(tmp_path / "a.png")


@pytest.mark.slow
def test_matplotlib_is_imported_lazily_and_pyplot_never(tmp_path):
    script = """
import sys
from gpusmo import plot
assert "matplotlib" not in sys.modules
plot.plot_confusion([0, 1], [0, 1]).figure.savefig(sys.argv[1])
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], check=True)
    assert (tmp_path / "a.png").stat().st_size


def test_a_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    def fail_to_save(figure, file, **options):
        file.write(b"half")
        raise MemoryError

    (path := tmp_path / "a.png").write_text("earlier")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail_to_save)
    with pytest.raises(MemoryError):
        save_report(path, SVC().fit(PLANAR_X, LABELS), PLANAR_X, LABELS)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
