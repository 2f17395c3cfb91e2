import io

import numpy as np
import pyarrow as pa
import pytest
import torch

from partition import Table
from support.data import frame
from support.tables import content

boto3 = pytest.importorskip("boto3")
server = pytest.importorskip("moto.server")
pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def s3():
    moto = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    url = "http://{}:{}".format(*moto.get_host_and_port())
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
    client.create_bucket(Bucket="data")

    def put(key, body):
        client.put_object(Bucket="data", Key=key, Body=body)
        return f"s3://data/{key}"

    yield put, {"key": "dummy", "secret": "dummy", "endpoint_url": url}
    moto.stop()


def test_files_folders_and_globs_read_as_local_ones_do(s3):
    put, options = s3
    data = frame(40)
    put("t/_SUCCESS", b"")
    put("t/0.parquet", data[:25].to_parquet(index=False))
    put("t/1.parquet", data[25:].to_parquet(index=False))
    for url in (put("a.csv", data.to_csv(index=False)), "s3://data/t", "s3://data/t/*.parquet"):
        assert content(url, storage_options=options) == data.to_dict("list")


def test_mapped_formats(s3):
    put, options = s3
    for name, save in (("a.npy", np.save), ("a.pt", lambda file, x: torch.save(x, file))):
        save(buffer := io.BytesIO(), torch.arange(3))
        assert content(put(name, buffer.getvalue()), storage_options=options) == {
            "column_0": [0, 1, 2]
        }


def test_a_missing_or_replaced_object_is_an_error(s3):
    put, options = s3
    with pytest.raises(FileNotFoundError, match=r"s3://data/none\.csv"):
        Table("s3://data/none.csv", storage_options=options)
    table = Table(put("b.csv", b"a,b\n1,2\n"), storage_options=options)
    assert len(table) == 1
    put("b.csv", b"a,b\n3,4\n")
    with pytest.raises(RuntimeError, match="changed"):
        table.take([0])


def test_compressed_objects(s3):
    put, options = s3
    for codec in ("gzip", "zstd"):
        url = put(f"{codec}.csv", pa.compress(b"a,b\n1,2\n", codec, asbytes=True))
        assert content(url, storage_options=options) == {"a": [1], "b": [2]}
