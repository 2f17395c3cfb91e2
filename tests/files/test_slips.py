from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from partition import Files, PreloadedDataset


def test_a_list_of_tables_is_taken_as_samples_with_a_warning(write):
    paths = [str(write("a\n1\n2\n", name)) for name in ("a.csv", "b.csv")]
    for load in (None, lambda row: row.upper()):
        with pytest.warns(UserWarning, match=r"one sample.*Table\(paths\)") as caught:
            assert len(PreloadedDataset(paths, load)) == 2
        assert caught[0].filename == __file__
    for load in (pd.read_csv, lambda p: len(pd.read_csv(p)), lambda path: path):
        assert len(PreloadedDataset(paths, load)) == 2
    assert len(PreloadedDataset(paths, lambda p: [p] * 3, flatten=True)) == 6
    for source, load in ((["a.jpg"], None), (["a.npy"], len), (["a.csv", "words"], None)):
        assert len(PreloadedDataset(source, load)) == len(source)


def test_a_tuple_of_columns_is_taken_as_samples_with_a_warning():
    x, y = np.zeros((5, 3)), torch.arange(5)
    with pytest.warns(UserWarning, match=r"as 2 samples.*TensorDataset\(x, y\)"):
        assert len(PreloadedDataset((x, y))) == 2
    for source in ([x, x], (x, x[1:]), torch.zeros(100, 3).unbind()):
        assert len(PreloadedDataset(source)) == len(source)


def test_opening_the_path_of_a_row_is_sent_to_its_bytes(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.txt").write_text("a cat")
    with pytest.raises(RuntimeError, match=r"cat/1.txt.*relative.*row\['bytes'\]"):
        PreloadedDataset(Files(tmp_path), lambda row: Path(row["path"]).read_text())
