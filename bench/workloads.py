"""The table of workloads, with their speed targets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from bench.datasets import conditioning, domains, generated, shifted, untuned
from bench.datasets.real import (
    Dataset,
    assign_multiple_labels,
    load_images,
    load_iris_dataset,
    load_libsvm_files,
    make_pixel_targets,
    precompute_kernel,
    standardise_columns,
    vary_brightness,
)
from bench.targets import DEFAULT_TARGET, PeerTarget, SelfTarget, Target

QUICK = "quick"  # the group whose answers are checked, and which is not timed


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    load: Callable[[], Dataset]
    estimator: str
    params: dict[str, Any]
    slow: bool = False  # scikit-learn needs about half a minute or more
    targets: dict[str, Target] = field(default_factory=dict)
    opt_in: bool = False  # selected by its name or its group, never by a glob
    gpusmo_only: bool = False  # gpusmo only
    computes_kkt_gap: bool = True  # whether the float64 gap is cheap enough to compute by default
    busy: bool = False  # another process keeps one core busy
    commands: bool = False  # run from the command line, on CSV files
    wrapped: bool = False  # for many targets, gpusmo too runs in scikit-learn's wrapper

    def create_estimator(self, **overrides: Any) -> Any:
        """Return gpusmo's estimator for this workload, unfitted."""
        import gpusmo  # here, to keep it out of the peers' processes

        return getattr(gpusmo, self.estimator)(**self.params | overrides)

    @property
    def is_search(self) -> bool:
        return self.estimator.endswith("Search")

    @property
    def formulation(self) -> str:
        """The estimator, or the one that a search tunes or that each of many targets has."""
        return (
            self.estimator[-3:] if self.has_many_targets else self.estimator.removesuffix("Search")
        )

    @property
    def has_many_targets(self) -> bool:
        return self.estimator in ("OneVsRestSVC", "MultiOutputSVR")

    @property
    def calls(self) -> dict[str, Target]:
        """The calls to time, with their targets. Every workload has a fit and a prediction."""
        return {"fit": DEFAULT_TARGET, "predict": DEFAULT_TARGET, **self.targets}


_EVEN = (0, 2, 4, 6, 8)
_DIGITS = {"C": 10, "gamma": 0.02}
_BYTES = {"C": 10, "gamma": 0.02 / 255**2}
_ZERO = {"C": 200, "gamma": 0.005}
_HARD = {"C": 10, "gamma": 0.125}
_SIGMOID = {"kernel": "sigmoid", "C": 10, "gamma": 0.005, "coef0": -1}
_GRID = {"Cs": [1, 10, 100], "gammas": [0.01, 0.02, 0.04], "cv": 5}
_LIBSVM_GRID = {
    "Cs": [2.0**k for k in range(-5, 16, 2)],
    "gammas": [2.0**k for k in range(-15, 4, 2)],
    "cv": 5,
}
_NO_SLOWER: dict[str, Target] = {"fit": PeerTarget(1, slack=0)}
_ONE_ROW: dict[str, Target] = {"predict_one": PeerTarget(slack=0.0002, peer="scikit-learn")}
_mnist = partial(load_images, "mnist")
_fashion = partial(load_images, "fashion-mnist")
_a9a = partial(load_libsvm_files, "a9a", "a9a.t", 123)
_regression = partial(generated.make_regression, 30_000)
_few_digits = partial(load_images, "mnist-5k", 400)
_few_points = partial(generated.make_low_dimensional, 500, 500)
_few_values = partial(generated.make_regression, 400, 400)


def _make_h100_target(seconds: float) -> Target:
    """Return the default target, with a limit of `seconds` on an H100."""
    return replace(DEFAULT_TARGET, h100_seconds=seconds)


def _make_scaling_series(
    suffix: str, positive: tuple[int, ...], params: dict[str, Any]
) -> list[Workload]:
    """Return three sizes. Time may grow no faster than samples x support vectors."""
    series: list[Workload] = []
    for thousands in (6, 60, 600):
        largest = thousands == 600
        targets: dict[str, Target] = {}
        if series:
            h100 = 10 if largest and not positive else None
            targets["fit"] = SelfTarget(1, series[-1].name, per_work=True, h100_seconds=h100)
        name, load = (
            f"scale-{thousands}k{suffix}",
            partial(shifted.make_shifted_digits, 1000 * thousands, positive),
        )
        workload = Workload(name, "scale", load, "SVC", params, targets=targets, gpusmo_only=True)
        series.append(replace(workload, opt_in=largest, computes_kkt_gap=not largest))
    return series


def _make_ill_conditioned(
    name: str, load: Callable[[], Dataset], estimator: str, **params: Any
) -> Workload:
    """scikit-learn needs over 10 s for each of these, and often far longer: see `--timeout`."""
    targets: dict[str, Target] = {"fit": PeerTarget(20, peer="scikit-learn")}
    return Workload(name, "conditioning", load, estimator, params, slow=True, targets=targets)


def _make_non_libsvm(kernel: str, load: Callable[[], Dataset], **params: Any) -> Workload:
    """The peers lack this kernel, so their time includes computing its matrix."""
    params, name = {"kernel": kernel, **params}, f"{kernel}-20k"
    return Workload(name, "kernels", load, "SVC", params, slow=True, targets={"fit": PeerTarget(3)})


def _make_multi_target(
    name: str, load: Callable[[], Dataset], estimator: str, **params: Any
) -> list[Workload]:
    """One batch, and then scikit-learn's wrapper around gpusmo's own estimator."""
    batch = Workload(name, "targets", load, estimator, params, True, {"fit": PeerTarget(15)})
    return [
        batch,
        replace(batch, name=f"{name}-wrapped", wrapped=True, gpusmo_only=True, targets={}),
    ]


def _make_quick(name: str, load: Callable[[], Dataset], estimator: str, **params: Any) -> Workload:
    return Workload(f"quick-{name}", QUICK, load, estimator, params, opt_in=True)


# fmt: off
_ALL_WORKLOADS = [
    Workload("mnist-60k", "images", _mnist, "SVC", _DIGITS, slow=True,
             targets={"fit": PeerTarget(13, h100_seconds=0.12),
                      "predict": PeerTarget(4, h100_seconds=0.006)}),
    Workload("fashion-60k", "images", _fashion,
             "SVC", {"C": 10, "gamma": "scale"}, slow=True, targets={"fit": PeerTarget(11)}),
    Workload("mnist-60k-relit", "images", partial(vary_brightness, _mnist), "SVC", _DIGITS,
             slow=True),
    Workload("fashion-60k-standard", "images", partial(standardise_columns, _fashion),
             "SVC", {"C": 10, "gamma": "scale"}, slow=True),
    Workload("mnist-60k-zero", "images", partial(_mnist, positive=(0,)),
             "SVC", _ZERO, slow=True, targets={"fit": PeerTarget(5, h100_seconds=0.038)}),
    Workload("mnist-60k-even", "images", partial(_mnist, positive=_EVEN), "SVC", _DIGITS,
             slow=True, targets={"fit": PeerTarget(4, h100_seconds=0.11)}),
    Workload("mnist-10k", "images", partial(_mnist, 10_000), "SVC", _DIGITS, slow=True,
             targets={"fit": PeerTarget(5)}),
    Workload("mnist-20k-hard", "images", partial(_mnist, 20_000), "SVC", _HARD, slow=True),

    Workload("search-10k", "search", partial(_mnist, 10_000), "SVCSearch", _GRID, slow=True,
             targets={"fit": PeerTarget(8, h100_seconds=0.3)}),
    Workload("search-110-points", "search", partial(generated.make_few_features, 3_000),
             "SVCSearch",
             _LIBSVM_GRID, slow=True, targets={"fit": PeerTarget(8, h100_seconds=1.5)}),

    Workload("mnist-60k-200mb", "limits", _mnist, "SVC", {"cache_size": 200, **_DIGITS},
             slow=True, targets={"fit": PeerTarget(3)}),
    Workload("mnist-10k-busy", "limits", partial(_mnist, 10_000), "SVC", _DIGITS,
             gpusmo_only=True, busy=True, targets={"fit": SelfTarget(2.5, "mnist-10k")}),

    *_make_scaling_series("-zero", (0,), _ZERO),
    *_make_scaling_series("", (), _DIGITS),

    Workload("search-60k", "large", _mnist, "SVCSearch", _GRID, opt_in=True, gpusmo_only=True,
             targets={"fit": PeerTarget(h100_seconds=10)}),
    Workload("mnist-60k-hard", "large", _mnist, "SVC", _HARD, opt_in=True, gpusmo_only=True),

    Workload("a9a", "shapes", _a9a, "SVC", {"C": 1, "gamma": 0.05}, slow=True,
             targets={"fit": _make_h100_target(0.045)}),
    Workload("a9a-sparse", "shapes", partial(_a9a, sparse=True),
             "SVC", {"C": 1, "gamma": 0.05}, slow=True),
    Workload("low-dim-100k", "shapes", partial(generated.make_low_dimensional, 100_000),
             "SVC", {"C": 1, "gamma": 0.25}, slow=True),
    Workload("letters-26", "shapes", partial(generated.make_letters, 20_000),
             "SVC", {"C": 10, "gamma": 2}, targets={"fit": _make_h100_target(0.05)}),
    Workload("text-20k", "shapes", partial(generated.make_text, 20_000),
             "SVC", {"C": 1, "gamma": 1}, slow=True),
    Workload("clicks-40k", "shapes", partial(generated.make_clicks, 40_000),
             "SVC", {"gamma": 0.05}, slow=True),
    Workload("embeddings-12k", "shapes", partial(generated.make_embeddings, 12_000),
             "SVC", {"C": 3, "gamma": 1}, slow=True),
    Workload("wide-2k", "shapes", partial(generated.make_wide, 2_000),
             "SVC", {"C": 1, "gamma": 5e-5}, slow=True),
    Workload("genotypes-10k", "shapes", partial(generated.make_genotypes, 10_000),
             "SVC", {"C": 3, "gamma": 5e-4}, slow=True),
    Workload("classes-200", "shapes", partial(generated.make_many_classes, 6_000),
             "SVC", {"C": 3, "gamma": 0.03}),
    Workload("table-200k", "shapes", partial(generated.make_collisions, 200_000), "SVC",
             {"gamma": 1 / 28}, slow=True,
             targets={"fit": PeerTarget(6, h100_seconds=0.7), "predict": _make_h100_target(0.005)}),
    Workload("rare-40k", "shapes", partial(generated.make_rare_events, 40_000),
             "SVC", {"class_weight": "balanced"}, slow=True),
    Workload("series-20k", "shapes", partial(generated.make_series, 20_000), "SVR", {}, slow=True),
    Workload("free-50k", "shapes", partial(generated.make_overlapping, 50_000, 54),
             "SVC", {"C": 3}, slow=True),
    Workload("nu-poly-15k", "shapes", partial(generated.make_overlapping, 15_000, 100),
             "NuSVC", {"kernel": "poly", "nu": 0.3}, slow=True),
    Workload("separated-20-linear", "shapes", partial(generated.make_separated, 40_000, 20),
             "SVC", {"kernel": "linear"}, targets=_NO_SLOWER),
    Workload("separated-30", "shapes", partial(generated.make_separated, 40_000, 30),
             "SVC", {}, targets=_NO_SLOWER),
    Workload("hashed-16m", "shapes", partial(generated.make_hashed, 500, 2**24),
             "SVC", {"kernel": "linear"}, targets=_NO_SLOWER, computes_kkt_gap=False),
    Workload("hashed-100m", "shapes", partial(generated.make_hashed, 500, 10**8),
             "SVC", {"gamma": 1}, targets=_NO_SLOWER, computes_kkt_gap=False),

    Workload("float64-mnist-10k", "inputs", partial(_mnist, 10_000, dtype=np.float64),
             "SVC", _DIGITS, slow=True),
    Workload("uint8-mnist-10k", "inputs", partial(_mnist, 10_000, dtype=np.uint8),
             "SVC", _BYTES, slow=True),
    Workload("sparse-svr-4k", "inputs", partial(generated.make_ratings, 4_000),
             "SVR", {"C": 1, "gamma": 1}),

    Workload("linear-a9a", "kernels", _a9a, "SVC", {"kernel": "linear", "C": 0.1}, slow=True),
    Workload("linear-mnist-20k", "kernels", partial(_mnist, 20_000),
             "SVC", {"kernel": "linear", "C": 0.05}, slow=True),
    Workload("poly-mnist-10k", "kernels", partial(_mnist, 10_000),
             "SVC", {"kernel": "poly", "coef0": 1, **_DIGITS}, slow=True),
    Workload("poly-fashion-10k", "kernels", partial(_fashion, 10_000),
             "SVC", {"kernel": "poly", "C": 10}, slow=True),
    Workload("sigmoid-mnist-10k", "kernels", partial(_mnist, 10_000), "SVC", _SIGMOID, slow=True),
    Workload("precomputed-10k", "kernels",
             partial(precompute_kernel, partial(_mnist, 10_000, positive=_EVEN), 0.02),
             "SVC", {"kernel": "precomputed", "C": 10}),

    _make_non_libsvm("laplacian", partial(generated.make_histograms, 20_000), C=10, gamma=1),
    _make_non_libsvm("chi2", partial(generated.make_histograms, 20_000), C=10, gamma=1),
    _make_non_libsvm("tanimoto", partial(generated.make_fingerprints, 20_000), C=10),
    _make_non_libsvm("minmax", partial(generated.make_count_fingerprints, 20_000), C=10),

    *_make_multi_target("labels-20", partial(assign_multiple_labels, partial(_mnist, 10_000)),
                        "OneVsRestSVC", **_DIGITS),
    *_make_multi_target("targets-20", partial(make_pixel_targets, partial(_mnist, 10_000)),
                        "MultiOutputSVR", gamma=0.02),

    Workload("nu-svc-20k", "estimators", partial(_mnist, 20_000, positive=_EVEN),
             "NuSVC", {"nu": 0.1, "gamma": 0.02}, slow=True),
    Workload("svr-30k", "estimators", _regression,
             "SVR", {"C": 1, "gamma": 0.1, "epsilon": 0.1}, slow=True,
             targets={"fit": _make_h100_target(0.19), "predict": _make_h100_target(0.0015)}),
    Workload("nu-svr-30k", "estimators", _regression,
             "NuSVR", {"C": 1, "gamma": 0.1, "nu": 0.4}, slow=True),
    Workload("one-class-30k", "estimators", partial(generated.make_novelty, 30_000),
             "OneClassSVM", {"nu": 0.1, "gamma": 0.1}),
    # scikit-learn-intelex calibrates on the training rows with no folds, which is less work.
    Workload("probability-10k", "estimators", partial(_mnist, 10_000),
             "SVC", {"probability": True, "random_state": 0, **_DIGITS}, slow=True,
             targets={"fit": SelfTarget(3, "mnist-10k"), "predict_proba": PeerTarget()}),

    Workload("raw-cancer", "conditioning", conditioning.load_breast_cancer,
             "SVC", {"kernel": "linear", "C": 1000}),
    Workload("raw-diabetes", "conditioning", conditioning.load_diabetes,
             "SVR", {"kernel": "linear", "C": 1000}),
    _make_ill_conditioned("raw-households-5k", partial(conditioning.make_households, 5_000),
                  "SVC", kernel="linear", C=1),
    _make_ill_conditioned("raw-households-svr-5k",
                          partial(conditioning.make_households, 5_000, True),
                  "SVR", kernel="linear", C=1000),
    _make_ill_conditioned("noisy-linear-100k",
                          partial(conditioning.make_noisy_classes, 100_000, 30),
                  "SVC", kernel="linear", C=300),
    _make_ill_conditioned("moons-30k", partial(conditioning.make_moons, 30_000), "SVC", C=1e4,
                          gamma=1),
    _make_ill_conditioned("grid-corner-20k", partial(conditioning.make_noisy_classes, 20_000, 20),
                  "SVC", C=2**15, gamma=2**-13),

    Workload("terrain-60k", "untuned", partial(untuned.make_terrain, 60_000),
             "SVC", {"C": 10}, slow=True),
    Workload("motions-15k", "untuned", partial(untuned.make_motions, 15_000),
             "SVC", {"C": 10}, slow=True),
    Workload("prices-70k", "untuned", partial(untuned.make_prices, 70_000), "SVR", {}, slow=True),
    Workload("traffic-50k", "untuned", partial(untuned.make_traffic, 50_000),
             "OneClassSVM", {"nu": 0.05}, slow=True),

    Workload("spectra-8k", "domains", partial(domains.make_spectra, 8_000),
             "SVR", {"C": 3}, slow=True),
    Workload("brain-maps-1k", "domains", partial(domains.make_brain_maps, 1_200),
             "SVC", {"kernel": "linear"}, slow=True),
    Workload("land-cover-50k", "domains", partial(domains.make_land_cover, 50_000),
             "SVC", {"C": 10}, slow=True),
    Workload("baskets-15k", "domains", partial(domains.make_baskets, 15_000), "SVC", {}, slow=True),
    Workload("questionnaires-30k", "domains", partial(domains.make_questionnaires, 30_000),
             "SVC", {}, slow=True),

    Workload("csv-mnist-10k", "interfaces", partial(_mnist, 10_000, dtype=np.uint8),
             "SVC", _BYTES, slow=True, commands=True),
    Workload("save-mnist-10k", "interfaces", partial(_mnist, 10_000), "SVC", _DIGITS, slow=True,
             targets={"save": PeerTarget(), "load": PeerTarget()}),

    Workload("iris", "small", load_iris_dataset, "SVC", {"C": 1, "gamma": 0.5}, targets=_ONE_ROW),
    Workload("heart", "small", partial(load_libsvm_files, "heart_scale", "heart_scale", 13),
             "SVC", {"gamma": 1 / 13}, targets=_ONE_ROW),
    Workload("points-400", "small", partial(generated.make_low_dimensional, 400, 400), "SVC", {},
             targets=_NO_SLOWER),
    Workload("mnist-1k", "small", partial(load_images, "mnist-5k", 1_000), "SVC", _DIGITS),
    Workload("mnist-5k", "small", partial(load_images, "mnist-5k"), "SVC", _DIGITS,
             targets={"fit": _make_h100_target(0.02)}),

    _make_quick("digits", partial(load_images, "mnist-5k", 1_000), "SVC", **_DIGITS),
    _make_quick("float64", partial(_few_digits, dtype=np.float64), "SVC", **_DIGITS),
    _make_quick("uint8", partial(_few_digits, dtype=np.uint8), "SVC", **_BYTES),
    _make_quick("binary", partial(generated.make_low_dimensional, 4_000, 500), "SVC", gamma=0.25),
    _make_quick("linear", _few_points, "SVC", kernel="linear", C=0.1),
    _make_quick("poly", _few_points, "SVC", kernel="poly", gamma=0.1, coef0=1),
    _make_quick("sigmoid", _few_digits, "SVC", **_SIGMOID),
    _make_quick("precomputed", partial(precompute_kernel, _few_digits, 0.02), "SVC",
                kernel="precomputed"),
    _make_quick("embeddings", partial(generated.make_embeddings, 600, 400), "SVC", C=3, gamma=1),
    _make_quick("nu-svc", _few_points, "NuSVC", nu=0.3, gamma=0.25),
    _make_quick("svr", _few_values, "SVR", gamma=0.1),
    _make_quick("nu-svr", _few_values, "NuSVR", gamma=0.1, nu=0.4),
    _make_quick("sparse-svr", partial(generated.make_ratings, 300, 2_000, 300), "SVR", gamma=1),
    _make_quick("one-class", partial(generated.make_novelty, 500, 500), "OneClassSVM", nu=0.1,
                gamma=0.1),
    _make_quick("search", _few_points, "SVCSearch", Cs=[1, 10], gammas=[0.1, 0.3], cv=3),
]
# fmt: on

WORKLOADS = {workload.name: workload for workload in _ALL_WORKLOADS}


def select_workloads(patterns: Iterable[str]) -> list[Workload]:
    """Return, in the table's order, the workloads that a name, a group or a glob chooses."""
    selected_names = set()
    for pattern in patterns:
        matches = {
            workload.name
            for workload in _ALL_WORKLOADS
            if pattern in (workload.name, workload.group)
            or (fnmatchcase(workload.name, pattern) and not workload.opt_in)
        }
        if not matches:
            raise ValueError(f"No workload or group matches {pattern!r}; see --list.")
        selected_names |= matches
    return [workload for workload in _ALL_WORKLOADS if workload.name in selected_names]
