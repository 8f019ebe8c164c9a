"""Train a recommender on a click log: from partitioned Parquet files, or from a table in memory."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import seqloader

CITIES = np.array(["Accra", "Bergen", "Cusco", "Daegu"])
ITEMS = 200


def click_log(rows, month):
    """Made-up clicks, with what real logs have: text, nulls, times and lists of any length."""
    random = np.random.default_rng(month)
    city, item = random.integers(len(CITIES), size=rows), random.integers(ITEMS, size=rows)
    price, age = random.random(rows, np.float32), random.integers(18, 80, rows, np.int16)
    ends = np.append(0, random.integers(0, 8, rows).cumsum())
    seconds = random.integers(28 * 86400, size=rows).astype("m8[s]")
    liking = np.where(item % len(CITIES) == city, 3, -1) - 2 * price
    return pa.table({
        "month": np.full(rows, month),
        "at": np.datetime64(f"2024-{month:02}-01") + seconds,
        "city": CITIES[city],
        "item": 10**15 + item,
        "price": pa.array(price, mask=random.random(rows) < 0.1),
        "age": pa.array(age, mask=random.random(rows) < 0.2),
        "history": pa.LargeListArray.from_arrays(ends, random.integers(1, ITEMS, ends[-1])),
        "clicked": random.random(rows) < 1 / (1 + np.exp(-liking)),
    })  # fmt: skip


class Recommender(nn.Module):
    def __init__(self, categories, width=8):
        super().__init__()
        self.cities = nn.Embedding(len(categories["city"]), width)
        self.items = nn.Embedding(len(categories["item"]) + 1, width)  # the last is any new item
        self.history = nn.EmbeddingBag(ITEMS, width, padding_idx=0)
        self.head = nn.Linear(2 * width + 3, 1)

    def forward(self, batch):
        hours = torch.from_numpy(batch["at"].astype("M8[h]").astype(np.int64) % 24)
        numbers = torch.stack([batch["price"].nan_to_num(0.5), batch["age"] / 80, hours / 24], 1)
        match = self.cities(batch["city"]) * self.items(batch["item"])
        return self.head(torch.cat([match, self.history(batch["history"]), numbers], 1))[:, 0]


def train(open_months, epochs):
    data = open_months([1, 2], categories=["city", "item"], fill={"age": 0})
    # The same codes, and one more for the items that training has not seen.
    fill = {"age": 0, "item": len(data.categories["item"])}
    later = open_months([3], categories=data.categories, fill=fill)
    collate = seqloader.PadCollate()
    loader = seqloader.DataLoader(data, 256, shuffle=True, collate_fn=collate)
    model, loss_of = Recommender(data.categories), nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model(batch), batch["clicked"].float()).backward()
            optimizer.step()
        with torch.no_grad():
            batches = seqloader.DataLoader(later, 4096, collate_fn=collate)
            right = sum(((model(batch) > 0) == batch["clicked"]).sum() for batch in batches)
        print(f"Epoch {epoch}: {right / len(later):.0%} right on the next month")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="in each month")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--in-memory", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    log = {month: click_log(options.rows, month) for month in (1, 2, 3)}

    def in_memory(months, **columns):
        return seqloader.ArrayDataset(pa.concat_tables(log[n] for n in months), **columns)

    def from_files(months, **columns):
        paths = [Path(folder, "clicks", f"month={n}") for n in months]
        return seqloader.open_shards(paths, cache_dir=Path(folder, "cache"), **columns)

    with tempfile.TemporaryDirectory() as folder:
        if not options.in_memory:
            pq.write_to_dataset(pa.concat_tables(log.values()), Path(folder, "clicks"), ["month"])
        train(in_memory if options.in_memory else from_files, options.epochs)


if __name__ == "__main__":
    main()
