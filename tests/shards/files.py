"""Writing shards for the tests."""

import io
import json
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

SECRET = "hunter2hunter2"
FORMATS = ["tar", "jsonl", "parquet"]


def tar_bytes(members, form=tarfile.GNU_FORMAT):
    """A tar of (name, bytes) pairs, or of `TarInfo`s that have no data."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size, info.mtime = len(member[1]), 1.5
                tar.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def write(path, numbers, text="x"):
    """A shard whose samples each have their number as `id`, and some text."""
    rows = [{"id": number, "txt": f"{number}{text}".ljust(200, ".")} for number in numbers]
    if path.suffix == ".parquet":
        pq.write_table(
            pa.Table.from_pylist(rows), path, 20, compression=None, write_statistics=False
        )
    elif path.suffix == ".tar":
        members = [(f"{row['id']}.{k}", str(v).encode()) for row in rows for k, v in row.items()]
        path.write_bytes(tar_bytes(members))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_many(folder, form, files=4, each=50, first=0):
    folder.mkdir(exist_ok=True)
    for file in range(files):
        write(folder / f"{file:03}.{form}", range(first + file * each, first + (file + 1) * each))
    return list(range(first, first + files * each))


def ids(samples):
    return [int(sample["id"]) for sample in samples]


def ids_in(batches):
    return [int(number) for batch in batches for number in batch["id"]]


def bytes_in(folder):
    return sum(os.path.getsize(path) for path in folder.rglob("*") if path.is_file())
