"""The programs `gpusmo-svm-train` and `gpusmo-svm-predict`, for tools that take one path."""

import sys

from gpusmo.cli import main


def run_svm_train() -> None:
    main(["svm-train", *sys.argv[1:]])


def run_svm_predict() -> None:
    main(["svm-predict", *sys.argv[1:]])
