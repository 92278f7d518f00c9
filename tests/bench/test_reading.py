from bench import reading


def test_the_mixed_table_is_read_as_it_is_described(tmp_path):
    reading.make_mixed_table(3000).to_csv(path := tmp_path / "t.csv", index=False)
    data = reading.read_dataset(reading.ReaderOptions(str(path)))
    assert list(data.excluded_columns) == ["id", "day", "name"]
    assert data.schema.encoder.fit_transform(data.X).shape == (3000, 19 + 36)
