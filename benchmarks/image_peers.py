"""Loaders that decode images themselves: DALI's CPU pipeline, and SPDL's on FFmpeg.

Each gives what torchvision's recipe does, a float32 batch of shape (N, 3, 224, 224) with its
labels, though from other random draws. Like those in `contestants.py`, each is a context manager
that gives a function to start an epoch.
"""

import math
import random
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import chain, islice, repeat

import numpy as np
import torch

from benchmarks.contestants import WORKERS, index_batches, one_thread
from benchmarks.image_recipes import MEAN, RESIZED, SIDE, STD

AREA, ASPECT = (0.08, 1.0), (3 / 4, 4 / 3)  # as in RandomResizedCrop


def dali_images(recipe, files):
    """Only the crop is decoded. It is resized into floats, which DALI normalises faster."""
    from nvidia import dali
    from nvidia.dali import fn

    if recipe == "imagenet":
        distribution = {"random_area": AREA, "random_aspect_ratio": ASPECT}
        crops = fn.decoders.image_random_crop(files, use_fast_idct=True, **distribution)
        mirror = fn.random.coin_flip()
    else:
        shape = fn.peek_image_shape(files)
        side = dali.math.min(shape[0], shape[1]) * (SIDE / RESIZED)
        crops = fn.decoders.image_crop(files, use_fast_idct=True, crop_h=side, crop_w=side)
        mirror = 0
    resized = fn.resize(crops, size=(SIDE, SIDE), dtype=dali.types.FLOAT)
    return fn.crop_mirror_normalize(
        resized, mirror=mirror, mean=[255 * each for each in MEAN], std=[255 * each for each in STD]
    )


@contextmanager
def dali_pipeline(threads, depth, recipe, samples, batch_size):
    from nvidia import dali

    paths, labels = map(list, zip(*samples, strict=True))
    options = {"device_id": None, "prefetch_queue_depth": depth}
    with dali.Pipeline(batch_size, threads, **options) as pipeline:
        files, targets = dali.fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
        pipeline.set_outputs(dali_images(recipe, files), targets)
    pipeline.build()

    def epoch():
        for _ in range(len(samples) // batch_size):
            yield [torch.from_dlpack(each.as_tensor()) for each in pipeline.run()]

    yield epoch


def random_box(height, width):
    """The width, height, left and top of a crop with RandomResizedCrop's distribution."""
    for _ in range(10):
        area = height * width * random.uniform(*AREA)
        aspect = math.exp(random.uniform(*map(math.log, ASPECT)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            return across, down, random.randint(0, width - across), random.randint(0, height - down)
    return central_box(height, width, 1)


def central_box(height, width, share):
    side = round(min(height, width) * share)
    return side, side, (width - side) // 2, (height - side) // 2


def spdl_batch(recipe, samples, indices):
    """FFmpeg crops and scales before it converts the colours, and starts no threads of its own."""
    from spdl import io

    demuxing = io.demux_config(format="jpeg_pipe")
    decoding = io.decode_config(decoder_options={"threads": "1"})
    is_training, frames = recipe == "imagenet", []
    for index in indices:
        packets = io.demux_image(samples[index][0], demux_config=demuxing)
        size = packets.height, packets.width
        box = random_box(*size) if is_training else central_box(*size, SIDE / RESIZED)
        filters = [
            "crop={}:{}:{}:{}".format(*box),
            f"scale={SIDE}:{SIDE}:flags=bilinear:threads=1",
            "format=rgb24",
            *(["hflip=threads=1"] if is_training and random.random() < 0.5 else []),
        ]
        description = ",".join(filters)
        frames.append(io.decode_packets(packets, decode_config=decoding, filter_desc=description))
    pixels = io.to_numpy(io.convert_frames(frames)).transpose(0, 3, 1, 2)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    images = torch.from_numpy(np.ascontiguousarray(pixels)).float()
    labels = torch.tensor([samples[index][1] for index in indices])
    return images.mul_(1 / (255 * std)).sub_(mean / std), labels


@contextmanager
def spdl_pipeline(threads, depth, recipe, samples, batch_size):
    from spdl.pipeline import PipelineBuilder

    one_thread()
    # One pipeline serves every epoch, as DALI's does, so that it never has to fill again.
    batches = index_batches(samples, batch_size)
    pipeline = (
        PipelineBuilder()
        .add_source(chain.from_iterable(repeat(batches)))
        .pipe(partial(spdl_batch, recipe, samples), concurrency=threads)
        .add_sink(depth)
        .build(num_threads=threads)
    )
    with pipeline.auto_stop():
        iterator = iter(pipeline.get_iterator())
        yield lambda: islice(iterator, len(batches))


def obstacle(peer):
    """Why a peer cannot run here, or an empty string. DALI needs Linux, and SPDL needs FFmpeg."""
    try:
        if peer == "DALI":
            import_module("nvidia.dali")
        else:
            import_module("spdl.io").decode_config()
    except (ImportError, RuntimeError) as error:
        return str(error).splitlines()[0]
    return ""


RACED_RECIPES = "imagenet", "evaluation"
# A spare thread fills the gaps between batches on some machines, and is in the way on others.
IMAGE_PEERS = {
    (peer, f"{threads} threads, {depth} ahead"): partial(pipeline, threads, depth)
    for peer, pipeline in {"DALI": dali_pipeline, "spdl.io": spdl_pipeline}.items()
    for threads, depth in [(WORKERS, 2), (WORKERS + 1, 4)]
}
