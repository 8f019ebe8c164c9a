"""Transforms in traced code: by the batch if they have a batched form, or else by following them.

The known transforms are the only operations that may draw. Their numbers are drawn for the whole
batch at once, in the order in which its samples would have drawn them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from seqloader.base.generators import random_state_kept
from seqloader.base.messages import name_of
from seqloader.base.torch_internals import is_plain_call
from seqloader.batches.memory import HEAP
from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import holds_pictures
from seqloader.reading.tracing.arrays import example_for, to_numpy
from seqloader.reading.tracing.functions import Arguments, Options, call, call_object, call_unknown
from seqloader.reading.tracing.graph import Array
from seqloader.reading.tracing.indexing import view_of
from seqloader.reading.tracing.stacking import stacked
from seqloader.reading.tracing.stand_ins import exposed, perform, value_of
from seqloader.reading.tracing.values import PerRow, Stacked, Trace, is_plain, stop
from seqloader.reading.transforms import (
    Program,
    finds_its_image,
    flattened,
    is_users,
    steps_for,
    why_unknown,
)
from seqloader.reading.verification import on_a_copy


@call_unknown.register(object)
def call_transform(function: object, trace: Trace, arguments: Arguments, options: Options) -> Any:
    singles, containers, are_known = trace.for_each_epoch.watch_call(
        partial(_parts, function), equal=True
    )
    if not (containers or are_known[0]):
        return _follow(function, trace, arguments, options)
    if options or (len(arguments) > 1 and not all(map(finds_its_image, singles))):
        stop(f"gives {name_of(function)} more than an image")
    trace.builder.watch(*containers)
    value = arguments[0] if len(arguments) == 1 else tuple(map(exposed, arguments))
    for is_known, pairs in groupby(zip(singles, are_known, strict=True), itemgetter(1)):
        run = [single for single, _ in pairs]
        if is_known:
            value = transformed(trace, run, value)
        else:
            for each in run:
                value = call(trace, trace.hold(each), value)
    return value


def _parts(transform: object) -> tuple[list[Any], list[Any], list[bool]]:
    singles, containers = flattened(transform)
    return singles, containers, [not why_unknown(each) for each in singles]


def _follow(function: Any, trace: Trace, arguments: Arguments, options: Options) -> Any:
    if getattr(type(function), "__call__", None) is not torch.nn.Module.__call__:  # noqa: B004
        return call_object(function, trace, arguments, options)
    if not trace.rely_on(is_plain_call, function):
        stop(f"calls {name_of(function)}, which has a hook or is compiled")
    forward = perform(trace, getattr, trace.hold(function), "forward")
    return call(trace, forward, *arguments, **options)


def transformed(trace: Trace, transforms: Sequence[Any], value: Any) -> Any:
    """Some transforms in turn, which all have a batched form."""
    if type(value) in (tuple, list, dict) and value:
        return _with_labels(trace, transforms, value)
    if not isinstance(value, PerRow):
        stop(f"gives {name_of(transforms[0])} something that is not the sample's")
    source, graph = stacked(trace, value), trace.graph
    column, row = source.column, to_numpy(source.example)[None]
    if column.row_type in ARRAYS:
        column = replace(column, row_type=np.ndarray)
    elif holds_pictures(column):
        row = _channels_first(row)
        column = replace(column, row_shape=row.shape[1:])
        source = view_of(row[0], source, _channels_first if len(source.shape) > 2 else _one_channel)
    steps = steps_for(transforms, column)
    if any(map(is_users, transforms)):
        trace.may_hide_draws = True
        with random_state_kept():
            on_a_copy(transforms, value.example)
    trace.builder.watch(*transforms)
    trace.transforms += map(name_of, transforms)
    program, is_new = Program(steps), any(step.column.dtype != column.dtype for step in steps)

    def run(batch: Array, drawn: Any, out: Array | None) -> Array:
        if out is None:
            return program.run(batch, drawn, HEAP)
        program.run_into(out, batch, drawn)
        return out

    batch = graph.copy(source.node, column)  # which the steps may change
    node = graph.fill(run, batch, trace.draws(program.ranges), column=program.column)
    row = run(row.copy(), np.zeros((1, len(program.ranges)), np.int64), None)
    column = program.column
    if holds_pictures(column):
        node, row = graph.add(_channels_last, node), _channels_last(row)
        column = replace(column, row_shape=row.shape[1:])
    found = Stacked(trace, example_for(column, row[0]), column, lambda: node)
    found.is_borrowed = not is_new  # as a crop is a view
    return found


def _with_labels(trace: Trace, transforms: Sequence[Any], sample: Any) -> Any:
    """A whole sample through transforms that change only the image, which comes first."""
    image, *labels = map(value_of, sample.values() if type(sample) is dict else sample)
    if not (all(map(finds_its_image, transforms)) and all(map(_is_label, labels))):
        stop(f"gives {name_of(transforms[0])} more than an image")
    parts = map(exposed, [transformed(trace, transforms, image), *labels])
    return dict(zip(sample, parts, strict=True)) if type(sample) is dict else type(sample)(parts)


def _is_label(part: object) -> bool:
    example = part.example if isinstance(part, PerRow) else part
    return is_plain(example) or (type(example) is torch.Tensor and not example.ndim)


# A picture's pixels are kept as numpy would give them, and steps take them with the channels first.
def _channels_first(pictures: Array) -> Array:
    return np.moveaxis(pictures, -1, -3) if pictures.ndim > 3 else _one_channel(pictures)


def _one_channel(pictures: Array) -> Array:
    return pictures[..., None, :, :]


def _channels_last(images: Array) -> Array:
    return images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
