"""The few things that a function can do to a stand-in without the stand-in being told.

Python lets no object see `is`, a `match` on its structure, or a handler that swallows its errors.
So those are looked for in the bytecode. A handler that names its exceptions needs no search: the
names are stand-ins too, which match nothing, and so the trace ends there.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType
from typing import NamedTuple

_HANDLER, _IS = dis.opmap["PUSH_EXC_INFO"], dis.opmap["IS_OP"]
_MATCHES = {dis.opmap[f"MATCH_{kind}"] for kind in ("SEQUENCE", "MAPPING", "CLASS", "KEYS")}
_STORES = {dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_DEREF"]}
# What may lie between a handler's start and its test of the exception.
_NAMING = {
    dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE", "EXTENDED_ARG", "CACHE")
}
_SAFE_HANDLERS = {dis.opmap["CHECK_EXC_MATCH"], dis.opmap["WITH_EXCEPT_START"]}


class IdentityTest(NamedTuple):
    """An `is`. Its right side is a constant, or a global and some attributes, or else unknown."""

    line: int | None
    constant: tuple[object, ...] = ()
    names: tuple[str, ...] = ()


@lru_cache(maxsize=512)
def blind_spot(code: CodeType) -> tuple[int | None, str] | None:
    """The line and the description of something that makes a function unsafe to trace."""
    # The opcodes alone, as `dis` would take milliseconds over a library's long function.
    opcodes = [(place, each) for place, each in enumerate(code.co_code[::2]) if each not in _NAMING]
    for (place, opcode), (next_place, following) in pairwise(opcodes):
        if opcode in _MATCHES:
            return _line_at(code, place), "matches a value's structure"
        if opcode == _HANDLER and following not in _SAFE_HANDLERS:
            what = "has a bare except or a finally, which could hide a stop"
            return _line_at(code, next_place), what
    inner = (blind_spot(each) for each in code.co_consts if type(each) is CodeType)
    return next(filter(None, inner), None)


def _line_at(code: CodeType, place: int) -> int | None:
    return next(islice(code.co_positions(), place, None))[0]


@lru_cache(maxsize=512)
def identity_tests(code: CodeType) -> list[IdentityTest]:
    return [
        _identity_test(instructions[: place + 1])
        for instructions in _instructions(code, {_IS})
        for place, each in enumerate(instructions)
        if each.opcode == _IS
    ]


def may_write_or_branch(code: CodeType) -> bool:
    """Whether it assigns to an attribute or a global, or tests anything but `self.attribute`."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "TO_BOOL"]
    for place, each in enumerate(instructions):
        if each.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            return True
        if "JUMP" in each.opname and "_IF_" in each.opname:
            owner, tested = instructions[max(0, place - 2)], instructions[place - 1]
            if tested.opname != "LOAD_ATTR" or owner.argval != code.co_varnames[0]:
                return True
    return False


def line_of_store(code: CodeType, name: str) -> int | None:
    """Where a global or a nonlocal is assigned to."""
    found = (each for part in _instructions(code, _STORES) for each in part)
    return next(
        (_line(each) for each in found if each.opcode in _STORES and each.argval == name), None
    )


def _identity_test(instructions: list[dis.Instruction]) -> IdentityTest:
    line, names = _line(instructions[-1]), list[str]()
    for later, each in pairwise(reversed(instructions)):
        if later.is_jump_target:  # the operand may come from elsewhere
            break
        if each.opname == "LOAD_COMMON_CONSTANT":  # Python 3.14 asks whether `tuple` is its own
            return IdentityTest(line, constant=(tuple,))
        if each.opname == "LOAD_CONST" and not names:
            return IdentityTest(line, constant=(each.argval,))
        if each.opname == "LOAD_GLOBAL":
            return IdentityTest(line, names=(each.argval, *names))
        if each.opname != "LOAD_ATTR":
            break
        names.insert(0, each.argval)
    return IdentityTest(line)


def _instructions(code: CodeType, wanted: set[int]) -> Iterator[list[dis.Instruction]]:
    """Those of the code and of each function inside it, if it has a `wanted` one. `dis` is slow."""
    if not wanted.isdisjoint(code.co_code[::2]):
        yield list(dis.get_instructions(code))
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _instructions(inner, wanted)


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None
