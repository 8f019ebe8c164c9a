"""The exact path: running a dataset's own transforms on the image kernels, for the same pixels.

This decides whether they may, and makes the `Loan` that lets them. `Decode` is the other path.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, singledispatch
from typing import Any

from seqloader.base.messages import name_of
from seqloader.base.torch_internals import has_function_mode
from seqloader.reading.loans import (
    KERNELS,
    Holdings,
    Loan,
    call_as_its_own,
    lent_class,
    loan_for,
    own_class,
    prepare,
)
from seqloader.reading.recognition import Recognition
from seqloader.vision import chains, proof
from seqloader.vision.endings import TO_TENSOR, forget_endings
from seqloader.vision.geometry import RESIZES
from seqloader.vision.handlers import HANDLERS, kind_of, look_again
from seqloader.vision.kernels import library

WHILE_DECODING = "done while decoding"  # a row of `explain()`


def why_not_exact(found: Recognition, transforms: Sequence[Any]) -> str | None:
    """Why the exact path is closed. If the kernels are on their way, `found` looks out for them."""
    if reason := proof.why_unproved_here():
        return reason
    if any(kind_of(each).startswith("timm.") for each in members(transforms)) and (
        reason := proof.why_timm_is_unproved()
    ):
        return reason
    if has_function_mode():
        return "a default device is set"
    try:
        library.load()
    except library.Unavailable as obstacle:
        if isinstance(obstacle, library.Compiling):
            found.watch_result(library.is_compiled, False)
        return str(obstacle)
    return None if proof.kernels_match() else "they do not give what this build of Pillow gives"


def members(transforms: Sequence[Any]) -> list[Any]:
    """Some transforms, and those inside them."""
    inner = (each.transforms for each in transforms if kind_of(each) in chains.CONTAINERS)
    return [*transforms, *(each for part in inner for each in members(list(part)))]


def is_open(found: Recognition, transforms: Sequence[Any], obstacle: str | None = None) -> bool:
    """Whether some transforms are to run on the kernels. `explain()` is told either way."""
    look_again()
    forget_endings()
    known = dict.fromkeys(chains.names_on_kernels(transforms, is_exact=True))
    for each in transforms:
        _advise(found, each)
    if known.keys() <= chains.LIGHT:
        return False
    names = ", ".join(known)
    if obstacle := obstacle or why_not_exact(found, transforms):
        found.remarks[KERNELS] = False, f"{obstacle}. They run {names} two to four times as fast"
    else:
        found.remarks[KERNELS] = True, f"{names}, bit for bit, where they get one RGB PIL image"
    return not obstacle


def _advise(found: Recognition, chain: object) -> None:
    """Tell `explain()` what a resize would gain from another place in its chain, or in `Decode`."""
    parts = [part for each in members([chain]) for part in chains.spelled_out(each)]
    resize = next((each for each in parts if kind_of(each) in RESIZES), None)
    if resize is None or not HANDLERS[kind_of(resize)].can(resize, True):
        return
    name = name_of(resize)
    if name not in chains.names_on_kernels([chain], is_exact=True):
        why = f"{name} is given a tensor. Move it ahead of the conversion to one"
        found.remarks["resizing on the kernels"] = False, why
    why = "for files, seqloader.vision's ImageFolder or Decode is faster, with nearly equal pixels"
    found.remarks.setdefault(WHILE_DECODING, (False, why))


@singledispatch
def report(transform: object, found: Recognition) -> None:
    """Tell `found` of a transform that has its own way with the kernels, as `Decode` has."""


@loan_for.register(Holdings)
def _loan_for_holdings(held: Holdings, found: Recognition) -> Loan | None:
    for each in held.transforms:
        report(each, found)
    transforms = outermost([each for each in held.transforms if not found.is_left_alone(each)])
    return loan_of(transforms) if is_open(found, transforms, held.obstacle) else None


@prepare.register(Holdings)
def _prepare(held: Holdings) -> None:
    if chains.names_on_kernels(outermost(held.transforms), True) and not proof.why_unproved_here():
        with suppress(library.Unavailable):
            library.load()
            proof.kernels_match()
            proof.decoders_match()


def loan_of(transforms: Sequence[Any]) -> Loan:
    """A loan to the outermost of those that can run on the kernels."""
    return Loan([(each, _on_kernels(own_class(each))) for each in outermost(transforms)])


def outermost(transforms: Sequence[Any]) -> list[Any]:
    kinds = {*HANDLERS, *chains.CONTAINERS, *TO_TENSOR, chains.PRESET}
    known = [each for each in transforms if kind_of(each) in kinds]
    inner = {id(each) for outer in known for each in members([outer])[1:]}
    return [each for each in known if id(each) not in inner]


@cache
def _on_kernels(cls: type) -> type:
    def call(transform: Any, *inputs: object, **options: object) -> Any:
        if len(inputs) != 1 or options:
            return call_as_its_own(transform, *inputs, **options)
        return chains.run([transform], inputs[0])

    return lent_class(cls, call)
