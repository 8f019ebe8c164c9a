"""An `ImageFolder` whose transforms are a `RandomResizedCrop` and then known ones, as a table.

Decoding a picture pushes torch's code out of the processor's caches, after which drawing a crop
takes several times as long. So the crops of several files are drawn first, from their headers.
"""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torchvision import get_image_backend
from torchvision import transforms as v1
from torchvision.datasets import folder
from torchvision.transforms import v2

from seqloader.batches.memory import Memory
from seqloader.reading.composites import label_of
from seqloader.reading.recognition import Recognition, spread_rows
from seqloader.reading.tables import OBJECTS, Column, Drawn, NotATable, Rows, Table, draw_integers
from seqloader.reading.transforms import Program, as_row, flattened
from seqloader.reading.verification import verify_table
from seqloader.vision.torchvision_internals import drawn_parameters, with_parameters
from seqloader.vision.transforms import is_torchvisions, patch_of

_HELD_BYTES = 1 << 21  # of files that wait to be decoded, beside the last one read


def folder_table(dataset: Any, found: Recognition) -> Table:
    singles, containers = flattened(dataset.transform)
    crop = singles[0] if len(singles) > 1 else None
    is_usual = type(crop) in (v1.RandomResizedCrop, v2.RandomResizedCrop) and not patch_of(crop)
    if not (is_usual and _loads_with_pil(dataset) and dataset.target_transform is None):
        raise NotATable(f"{label_of(dataset)} reads and decodes each sample on its own")
    found.watch(crop, *containers)
    found.may_draw = True
    column = Column(Image.Image, (3, *singles[0].size), np.dtype(np.uint8))
    program = Program(found.steps(singles[1:], column))
    table = _FolderTable(dataset, crop, program)
    verify_table(table, dataset, spread_rows(len(dataset)).tolist())
    return table


class _FolderTable(Table):
    """Decodes and crops each picture with PIL, and takes it through `program` into its place."""

    is_cheap = is_composable = False

    def __init__(self, dataset: Any, crop: Any, program: Program) -> None:
        self._dataset = dataset
        self._crop = crop
        self._program = program
        self.layout = program.column, Column(object, (), OBJECTS)
        self.length = len(dataset)

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        try:
            samples = [self._dataset.samples[row] for row in rows.tolist()]
            paths, targets = zip(*samples, strict=True)
        except (IndexError, TypeError, ValueError) as error:
            raise NotATable.after("looking up the files", error) from error
        program = self._program
        images = memory.array((len(rows), *program.column.row_shape), program.column.dtype)
        for number, (crop, numbers) in enumerate(self._crops(paths)):
            _, pixels = as_row(crop)  # type: ignore[misc]
            program.run_into(images[number : number + 1], [pixels], numbers)
        return [images, np.fromiter(targets, OBJECTS, len(rows))]

    def _crops(self, paths: Iterable[str]) -> Iterator[tuple[Image.Image, Drawn]]:
        """Each picture's crop, with the random numbers for its other transforms."""
        unread, ranges = iter(paths), self._program.ranges
        try:
            while pictures := _open_some(unread):
                draws = [
                    (self._draw_place(each), draw_integers(1, ranges) if ranges else None)
                    for each in pictures
                ]
                for place, numbers in draws:
                    yield self._cropped(pictures.pop(0), place), numbers
        except Exception as error:  # PIL has many for a damaged file
            raise NotATable.after("decoding a picture", error) from error

    def _draw_place(self, picture: Image.Image) -> Any:
        crop = self._crop
        if isinstance(crop, v2.Transform):
            return drawn_parameters(crop, picture)
        return crop.get_params(picture, crop.scale, crop.ratio)

    def _cropped(self, picture: Image.Image, place: Any) -> Any:
        crop, size = self._crop, picture.size
        picture.load()
        if picture.size != size:  # a few formats tell only once they are decoded
            raise ValueError("The picture's header does not give its size.")
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        if isinstance(crop, v2.Transform):
            return with_parameters(crop, picture, place)
        how = crop.size, crop.interpolation, crop.antialias
        return v1.functional.resized_crop(picture, *place, *how)


def _open_some(paths: Iterator[str]) -> list[Image.Image]:
    """The next few pictures, read but not decoded."""
    pictures: list[Image.Image] = []
    held = 0
    for path in paths:
        data = Path(path).read_bytes()
        pictures.append(Image.open(io.BytesIO(data)))
        if (held := held + len(data)) >= _HELD_BYTES:
            break
    return pictures


def _loads_with_pil(dataset: Any) -> bool:
    is_default = is_torchvisions(dataset.loader, "default_loader") and get_image_backend() == "PIL"
    return is_torchvisions(folder.pil_loader if is_default else dataset.loader, "pil_loader")
