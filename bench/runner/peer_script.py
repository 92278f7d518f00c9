"""What a peer's user would write in place of `gpusmo train` and `gpusmo predict`.

    peer_script.py TIMEOUT train DATA MODEL MODULE SETTINGS_AS_JSON
    peer_script.py TIMEOUT predict DATA MODEL OUTPUT

Unlike `gpusmo train`, it does not score the training rows.
"""

import importlib
import json
import signal
import sys

import joblib
import numpy as np
import pandas as pd


def main(timeout: str, command: str, data: str, model: str, *more: str) -> None:
    signal.alarm(int(timeout))  # the caller's own alarm would leave this process running
    table = pd.read_csv(data)
    y, X = table.pop("label").to_numpy(), table.to_numpy(np.float32)
    if command == "train":
        module, settings = more
        joblib.dump(importlib.import_module(module).SVC(**json.loads(settings)).fit(X, y), model)
    else:
        predicted = joblib.load(model).predict(X)
        np.savetxt(more[0], predicted, "%d")
        print(np.mean(predicted == y))


if __name__ == "__main__":
    main(*sys.argv[1:])
