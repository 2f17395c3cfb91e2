import copy
import io
import pickle
import pickletools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from partition import CachedDataset
from support.ranks import in_process
from support.readers import (
    Photos,
    Reading,
    counts,
    epoch,
    facts,
    noise,
    photos,
    same_as_unwrapped,
    seed_all,
)

pytestmark = pytest.mark.usefixtures("linux")


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path / "photos")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_augmenting_class_gives_its_own_samples_and_decodes_each_file_once(folder, workers):
    stats = same_as_unwrapped(Photos(folder), workers)
    held = stats["bytes"]
    counted = {"hits": 48, "misses": 24, "bytes": held}
    assert stats == {**counted, "full": False, "readers": {"Pillow": counted}}
    assert 1 < held / (24 * 32 * 24 * 3) < 1.15


def test_the_generators_are_left_as_the_class_leaves_them(folder):
    draws = []
    for wrap in (CachedDataset, lambda dataset: dataset):
        seed_all(0)
        data = wrap(Photos(folder))
        for index in (0, 0, 1):
            data[index]
        draws.append((random.random(), np.random.random(), torch.rand(()).item()))
    assert draws[0] == draws[1]


def test_attributes_are_the_wrapped_datasets_so_its_state_can_change_by_epoch(folder):
    plain, wrapped = Photos(folder), Photos(folder)
    data = CachedDataset(wrapped)
    for side in (4, 8, 12):
        plain.side = data.side = side
        assert epoch(data, side, workers=1) == epoch(plain, side, workers=1)
    assert (wrapped.side, data.paths, counts(data.stats())) == (12, plain.paths, (48, 24))
    del data.side
    assert not hasattr(data, "side")
    assert not hasattr(wrapped, "side")
    assert CachedDataset(Subset(plain, [0])).dataset is plain


def test_a_copy_can_be_given_its_own_transform(folder):
    data = CachedDataset(Photos(folder))
    epoch(data)
    for twin in (copy.copy(data), copy.deepcopy(data)):
        twin.side = 4
        assert (twin[0][0].shape[0], data[0][0].shape[0]) == (4, 16)
        assert twin.stats()["misses"] in (0, 24)


class Backwards(Reading):
    def __iter__(self):
        return reversed(self.items)


@pytest.mark.filterwarnings("ignore:CachedDataset")
@pytest.mark.parametrize("kind", [Reading, Backwards])
def test_iterating_gives_what_the_class_gives(kind):
    assert list(CachedDataset(kind(float, range(3)))) == list(kind(float, range(3)))


class Batched(Photos):
    def __getitems__(self, indices):
        return [(self[index][0], len(indices)) for index in indices]


class Doubled(CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * 2, 0


def test_getitems_is_used_and_remembered_where_the_class_has_one(folder):
    def batches(data):
        seed_all(0)
        return [facts(batch) for _ in range(2) for batch in DataLoader(data, 5)]

    data = CachedDataset(Batched(folder))
    assert batches(data) == batches(Batched(folder))
    assert counts(data.stats()) == (24, 24)
    assert not hasattr(CachedDataset(Photos(folder)), "__getitems__")
    assert next(iter(DataLoader(Doubled(Batched(folder)), 5)))[1].tolist() == [0] * 5


def test_a_pickle_holds_no_entries_and_no_private_name(folder):
    data = CachedDataset(Photos(folder), max_memory="1MB")
    empty = pickle.dumps(data)
    expected = epoch(data)
    assert pickle.dumps(data) == empty
    texts = [text for _, text, _ in pickletools.genops(empty) if isinstance(text, str)]
    assert not [text for text in texts if text.startswith("partition.")]
    twin = pickle.loads(empty)
    assert epoch(twin) == expected
    assert counts(twin.stats()) == (24, 0)


def test_a_pickle_of_the_first_format_opens():
    stored = (
        b"cpartition\n_restore\n(VCachedDataset\n(dVname\nVabc\nsVlength\nI2\nsVmax_memory\nI500\ns"
        b"Vdirectory\nNstR(dV_memo_dataset\n(lI7\naI8\nasb."
    )
    data = pickle.loads(stored)
    assert (type(data), len(data), data[1]) == (CachedDataset, 2, 8)


def test_the_repr_says_what_is_held(folder):
    data = CachedDataset(Photos(folder), max_memory=10_000)
    epoch(data)
    epoch(data)
    assert repr(data) == "CachedDataset(Photos, 9.7 KB in memory, full; Pillow: 4 hits, 44 misses)"


def test_with_room_for_half_the_same_half_is_served_in_every_epoch(folder):
    whole = same_as_unwrapped(Photos(folder))["bytes"]
    stats = same_as_unwrapped(
        Photos(photos(folder.with_name("other"))), 2, max_memory=whole // 2 + 99
    )
    assert (stats["hits"], stats["full"]) == (24, True)
    assert stats["bytes"] <= whole // 2 + 99


def test_each_dataset_has_its_own_budget(tmp_path):
    first, second = (
        CachedDataset(Photos(photos(tmp_path / name)), max_memory="70KB") for name in "ab"
    )
    for data in (first, second, first, second):
        epoch(data)
    assert counts(first.stats()) == counts(second.stats()) == (24, 24)


def test_another_class_over_the_same_files_adds_no_second_copy(folder):
    first = CachedDataset(Photos(folder))
    epoch(first)
    second = CachedDataset(Subset(Batched(folder), range(10)))
    epoch(second)
    assert (*counts(second.stats()), second.stats()["bytes"]) == (10, 0, 0)
    del first
    epoch(second)
    assert counts(second.stats()) == (10, 10)


def compressed(pixels, save):
    stream = io.BytesIO()
    save(Image.fromarray(pixels), stream, random.randrange(30, 36))
    return np.array(Image.open(stream))


def with_pillow(image, stream, quality):
    image.save(stream, "jpeg", quality=quality)


def with_opencv(image, stream, quality):
    cv2 = pytest.importorskip("cv2")
    stream.write(cv2.imencode(".jpg", np.array(image), [cv2.IMWRITE_JPEG_QUALITY, quality])[1])


def unnoticed(image, stream, quality):
    with_pillow(image, stream, quality)
    stream.write(random.randbytes(8))


@pytest.mark.parametrize("save", [with_pillow, with_opencv, unnoticed])
def test_jpeg_compression_as_an_augmentation_does_not_fill_the_cache(folder, save):
    dataset = Reading(lambda path: compressed(np.array(Image.open(path)), save), folder.iterdir())
    held = [same_as_unwrapped(dataset, epochs=epochs)["bytes"] for epochs in (2, 10)]
    assert held[0] == held[1] < (2.4 if save is unnoticed else 1.15) * 24 * 32 * 24 * 3


def test_bytes_that_have_changed_for_good_are_remembered_again():
    def encoded(seed):
        with_pillow(Image.fromarray(noise(seed)), stream := io.BytesIO(), 75)
        return stream.getvalue()

    data = CachedDataset(Reading(lambda content: Image.open(io.BytesIO(content)).copy(), [b""]))
    for seed in (100, 101):
        data.items = [encoded(seed)]
        assert len({data[0].tobytes() for _ in range(4)}) == 1
    assert counts(data.stats()) == (5, 3)


def test_threads_can_share_one_dataset(folder):
    dataset = Reading(lambda path: Image.open(path).tobytes(), sorted(folder.iterdir()))
    data, results = CachedDataset(dataset), []
    threads = [
        threading.Thread(target=lambda: results.append([data[i % 24] for i in range(96)]))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[dataset[i % 24] for i in range(96)]] * 4
    assert data.stats()["bytes"] < 1.15 * 24 * 32 * 24 * 3


def test_a_first_epoch_that_remembers_nothing_is_reported_once():
    data = CachedDataset(Reading(float, range(5)))
    with pytest.warns(UserWarning, match=r"nothing in 5 samples of Reading.*cached") as caught:
        assert epoch(data) == epoch(data)
    assert len(caught) == 1


def test_nothing_is_reported_of_a_class_that_is_served(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for limit in (None, 1):
            data = CachedDataset(ConcatDataset([range(30), Photos(folder)]), max_memory=limit)
            assert len([data[index] for index in range(54)]) == 54


class Stream(IterableDataset):
    def __iter__(self):
        yield 0


@pytest.mark.parametrize("wrong", [Stream(), Photos, "train", iter([]), DataLoader([0])])
def test_what_is_no_map_style_dataset_is_refused(wrong):
    with pytest.raises(TypeError, match="wraps a map-style Dataset"):
        CachedDataset(wrong)


def test_a_size_that_is_none_is_refused():
    with pytest.raises(ValueError, match="max_memory='lots' is not a size"):
        CachedDataset([0], max_memory="lots")


def test_a_directory_that_is_a_file_is_refused():
    with pytest.raises(NotADirectoryError, match="Pass directory= a folder"):
        CachedDataset([0], directory=__file__)


def with_another_pillow(_, folder):
    import PIL

    PIL.__version__ = "99.0.0"
    with pytest.warns(UserWarning, match="remembered nothing"):
        return same_as_unwrapped(Photos(folder))


def test_a_version_whose_internals_are_unknown_gets_no_hook(folder):
    assert in_process(with_another_pillow, folder)["readers"] == {}


def with_a_reader_replaced(_, folder):
    np.savetxt(folder / "a.txt", [1])
    np.loadtxt = lambda path: random.random()
    with pytest.warns(UserWarning, match="remembered nothing"):
        return same_as_unwrapped(Reading(np.loadtxt, [folder / "a.txt"]))


def test_what_a_program_has_put_in_a_readers_place_gets_no_hook(folder):
    assert in_process(with_a_reader_replaced, folder)["readers"] == {}


def test_hugging_faces_images_are_decoded_once(folder):
    pytest.importorskip("datasets.features")  # which the examples' folder lacks
    import datasets

    paths = sorted(map(str, folder.iterdir()))
    cells = [*paths[:12], *({"bytes": open(path, "rb").read()} for path in paths[12:])]  # noqa: SIM115
    features = datasets.Features(image=datasets.Image())
    table = datasets.Dataset.from_dict({"image": cells}, features)

    def turn(rows):
        return {"x": [np.array(image.rotate(random.random() * 90)) for image in rows["image"]]}

    def batches(data):
        seed_all(0)
        return [facts(batch) for _ in range(3) for batch in DataLoader(data, 5, shuffle=True)]

    data = CachedDataset(table.with_transform(turn))
    assert batches(data) == batches(table.with_transform(turn))
    assert counts(data.stats()) == (48, 24)
