"""Train straight from tar shards on a server, and go on from the same batch after a stop.

python examples/shards.py run/ --steps 50
python examples/shards.py run/

It writes and serves a few shards of its own. With --shards it reads yours, such as
"s3://bucket/train-{000..127}.tar", in which each sample has an `npy` array and a `cls` label.
"""

import argparse
import io
import tarfile
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch

import seqloader

CLASSES, PER_FILE = 10, 500


def write_shards(folder):
    """A file for each class, so that a poor shuffle would show in the accuracy."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for label, centre in enumerate(random.normal(size=(CLASSES, 64))):
        with tarfile.open(folder / f"{label}.tar", "w") as tar:
            for row in range(PER_FILE):
                np.save(features := io.BytesIO(), random.normal(centre, 2).astype(np.float32))
                for suffix, content in {"npy": features.getvalue(), "cls": b"%d" % label}.items():
                    member = tarfile.TarInfo(f"{label}-{row}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


class QuietServer(ThreadingHTTPServer):
    def handle_error(self, request, address):
        pass  # it sends whole files, and the client hangs up once it has what it asked for


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def own_shards(folder):
    if not folder.exists():
        write_shards(folder)
    with QuietServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{{0..{CLASSES - 1}}}.tar"
        server.shutdown()


def train(paths, options):
    shards = seqloader.open_shards(paths, cache_dir=options.folder / "cache", cache_limit="1GB")
    samples = seqloader.Pipeline(shards).map(seqloader.decode_sample)
    loader = seqloader.DataLoader(samples, 50, shuffle=True, num_workers=2, seed=0)

    model = torch.nn.Linear(samples[0]["npy"].size, options.classes)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    checkpoint = options.folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    steps = 0
    while loader.epoch < options.epochs and steps != options.steps:
        epoch, seen, right = loader.epoch, 0, 0
        for batch in loader:
            scores = model(batch["npy"].flatten(1).float())
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch["cls"]).backward()
            optimiser.step()
            seen, right = seen + len(scores), right + int((scores.argmax(1) == batch["cls"]).sum())
            if (steps := steps + 1) == options.steps:
                break
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(
            f"epoch {epoch}: {seen:,} of {len(shards):,} samples, {right / (seen or 1):.0%} right"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the checkpoint and the cache are kept")
    parser.add_argument("--shards", help="a path, URL, glob or brace range")
    parser.add_argument("--classes", type=int, default=CLASSES)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, help="stop after this many batches")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    source = nullcontext(options.shards) if options.shards else own_shards(options.folder / "data")
    with source as paths:
        train(paths, options)


if __name__ == "__main__":
    main()
