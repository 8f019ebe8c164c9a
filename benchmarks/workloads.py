"""The datasets of the race, each with its size, its batch size and what we aim to gain on it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import Dataset

from benchmarks import library
from benchmarks import user_datasets as users

NO_SLOWER = 0.9  # 1×, less the noise


class Workload(NamedTuple):
    make: Callable[[int, Path], Dataset]  # given a length and a scratch directory
    length: int  # about a second of torch's loader, or less
    batch_size: int
    target: float = NO_SLOWER  # our best rate ÷ torch's best
    collate_fn: Callable | None = None


USER_WORKLOADS = {
    "cast_rows": Workload(users.CastFeatures, 60_000, 128, 25),
    "series_windows": Workload(users.SlidingSeries, 60_000, 32, 6),
    "encoded_lists": Workload(users.Pretokenized, 10_000, 16, 4),
    "mnist_wrapper": Workload(users.TransformedSplit, 8_000, 64, 50),
    "pandas_rows": Workload(users.FrameRows, 16_000, 64),
    "token_windows": Workload(users.NextTokens, 40_000, 32),
    "list_of_dicts": Workload(users.Ratings, 40_000, 256),
    "cifar_arrays": Workload(users.TinyImages, 3_000, 128),
    "hdf5_rows": Workload(users.Spectra, 20_000, 64),
    "pillow_files": Workload(users.JitteredJpegs, 128, 16),
    "rotated_files": Workload(users.RotatedJpegs, 192, 32, 2),
    "image_captions": Workload(users.Captions, 288, 32, 1.6, users.collate_captions),
    "read_image_files": Workload(users.AnnotatedJpegs, 192, 16),
    "image_masks": Workload(users.Segmentation, 160, 8),
    "audio_files": Workload(users.Utterances, 640, 32),
    "tokenizer": Workload(users.Reviews, 1_600, 16),
    "own_collate": Workload(users.Translations, 24_000, 32, collate_fn=users.collate_translations),
    "negative_draws": Workload(users.SampledNegatives, 100_000, 512),
    "point_files": Workload(users.PointClouds, 2_048, 32),
}
LIBRARY_WORKLOADS = {
    "tensors": Workload(library.tensors, 100_000, 256, 70),
    "mnist": Workload(library.mnist, 12_000, 64, 60),
    "cifar": Workload(library.cifar, 6_000, 128, 12),
    "arrow": Workload(library.arrow, 20_000, 32, 12),
}
WORKLOADS = USER_WORKLOADS | LIBRARY_WORKLOADS
