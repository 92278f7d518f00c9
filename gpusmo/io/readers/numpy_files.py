"""NumPy's .npy and .npz files. Pickled objects are never loaded."""

import zipfile
from tokenize import TokenError
from typing import IO

import numpy as np

from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.input_file import CORRUPT_FILE_ADVICE

# The lowercase names of the rows and the labels, by preference. Those with a suffix are Keras's.
_TRAINING_KEYS = [("x", "y"), ("x_train", "y_train")]
_TEST_KEYS = [("x_test", "y_test")]


def read_npy(stream: IO[bytes]) -> np.ndarray:
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, TokenError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise ValueError("it holds object values. Save them .astype(float) or (str)") from error
        raise ValueError(f"it is damaged or truncated ({error}). {CORRUPT_FILE_ADVICE}") from error
    if stream.read(1):  # reading past the end also makes a decompressor verify its checksum
        raise ValueError("it holds more than one array. Save one to a file")
    return array


def read_npz(
    stream: IO[bytes], prefer_test_split: bool
) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Return the rows, the labels if there are any, and whether there is a test split."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = {
                name.removesuffix(".npy").lower(): name
                for name in archive.namelist()
                if name.endswith(".npy")
            }
            key_pairs = [*_TEST_KEYS, *_TRAINING_KEYS] if prefer_test_split else [*_TRAINING_KEYS]
            if len(members) == 1:  # a single array holds the rows, whatever its name
                key_pairs.append((next(iter(members)), ""))
            for rows_key, labels_key in key_pairs:
                if rows_key not in members:
                    continue
                y = read_npy(archive.open(members[labels_key])) if labels_key in members else None
                return read_npy(archive.open(members[rows_key])), y, "x_test" in members
    except (NotImplementedError, RuntimeError) as error:  # from zipfile, for unsupported flags
        raise zipfile.BadZipFile(error) from error
    raise ValueError(
        f"its arrays are {format_list(members)}. Name them X and y, or x_train and y_train"
    )
