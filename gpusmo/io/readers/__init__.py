"""Readers of data files. Start at `dataset_reader.read_dataset`."""
