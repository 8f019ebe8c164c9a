"""Seeded, random datasets as source text.

A body is written a statement at a time. Each is tried on one ordinary row, and the types that come
out decide what may follow. So nearly every body runs on most rows, and anything may happen on the
awkward ones. The same seed can give another body under other versions of the libraries.
"""

import random
import re
import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from tests.tracing.columns import LENGTH

IMPORTS = """\
import random
import numpy as np
import pandas as pd
import torch
from tests.tracing.columns import *
"""
TRIED_ROW = 3
# Away from the ends, the middle and the thirds, where a comparison of a few samples would look.
RARE_ROWS = [row for row in range(9, LENGTH - 9) if 1 < row % 16 < 14]
SHAPES = [(), (), (), (1,), (3,), (3,), (3,), (4,), (37,), (2, 3), (3, 3), (2, 1, 3)]
DTYPES = ["float32", "float64", "int64"] * 3
DTYPES += ["float16", "int32", "int16", "int8", "uint8", "bool"]
UNSIGNED = ["uint16", "uint32", "uint64"]


def choices(text):
    """The templates in some text, which " | " or a new line separates."""
    return [part for line in text.strip().splitlines() for part in line.strip().split(" | ")]


# In a template, {x} is the operand, {y} is any other value, and {v} is a new variable.
FILLERS = {
    "dtype": [f"np.{name}" for name in DTYPES if name != "bool"] + ["bool", "float", "int", "'f4'"],
    "torch_dtype": [f"torch.{name}" for name in [*DTYPES, "bfloat16", "long", "float"]],
    "operator": choices("+ | + | - | - | * | * | / | / | // | % | < | <= | == | != | > | >="),
    "edit": choices("+= | -= | *= | /="),
    "small": choices("1 | 2 | 3 | -1 | 7 | 255 | 0.5 | 0.1 | 255.0 | self.n | self.scale"),
    "scalar": choices("""
        0 | 2 | -3 | 255 | 256 | 1000 | 70000 | 2**31 | 2**53 + 1 | 2**63 | 10**30 | True
        0.1 | 3.0 | -0.0 | 1e-3 | 1e10 | 1e300 | float("inf") | float("nan") | SCALE | offset
        np.float32(0.1) | np.float64(0.1) | np.float16(3) | np.int64(300) | np.uint8(200)
        np.int8(-3) | np.array(0.1) | np.array(300) | torch.tensor(0.1) | torch.tensor(300)
        torch.tensor(0.1, dtype=torch.float64) | torch.tensor(7, dtype=torch.uint8)
        self.single | self.double | self.zero_d
    """),
    "caught": ["", " BaseException", " Exception"],
}
INDICES = ["i"] * 24 + choices("""
    i + 1 | i + self.n | i // 2 | i % 7 | i * 7 % LENGTH | -i - 1 | i - 5 | len(self) - 1 - i
    (i - 40) // 3 | (i - 40) % -9 | int(i) | divmod(i, 5)[1] | int(i / 2) | i * 2**62 % 89
    self.order[i] | self.order[i] | int(self.order[i]) | self.order[self.order[i]] | i + 9
    self.order[i] - 1 | self.order[i // 2] + 1
""")
WINDOWS = choices("""
    i : i + 3 | i : i + 3 | i : i + self.n | i + 1 : i + 5 | i : i + 6 : 2 | i : i + 1
    i // 2 * 2 : i // 2 * 2 + 3 | self.order[i] : self.order[i] + 3
    i : i + 10 | i - 2 : i + 1 | -i - 3 : -i | i : i + 2 + i // 90
""")
ARITHMETIC = choices("""
    {x} {operator} {y} | {x} {operator} {y} | {y} {operator} {x} | {x} {operator} {small}
    {x} {operator} {scalar} | {scalar} {operator} {x} | {small} {operator} {x} | -{x} | abs({x})
    ({x} - {small}) / {small} | {x} {operator} i | scaled({x}) | scaled({x}, by={small})
    self.shifted({x}) | (lambda value: value * {small})({x})
""")
TO_ARRAYS = choices("""
    torch.tensor({x}) | torch.tensor({x}, dtype={torch_dtype}) | torch.as_tensor({x})
    torch.as_tensor({x}, dtype={torch_dtype}) | np.array({x}) | np.array({x}, dtype={dtype})
    np.asarray({x}) | np.asarray({x}, {dtype})
""")
TO_NUMBERS = choices("""
    int({x}) | float({x}) | bool({x}) | np.float32({x}) | np.int64({x}) | torch.tensor([{x}])
    torch.tensor([{x}, {y}]) | np.array([{x}, {y}]) | torch.FloatTensor([{x}])
    torch.LongTensor([{x}])
""")
LEGACY = choices("torch.FloatTensor({x}) | torch.LongTensor({x}) | torch.Tensor({x})")
MOVES = choices("""
    {x}[0] | {x}[-1] | {x}[1:] | {x}[:-1] | {x}[::2] | {x}[None] | {x}[..., None] | {x}[..., 0]
    {x}[:, 1:] | {x}[[2, 0]] | {x}[i % 2] | {x}.reshape(-1) | {x}.reshape(1, -1) | {x}.flatten()
    {x}.squeeze() | {x}.squeeze(0) | {x}.swapaxes(0, -1) | {x}.reshape({x}.shape[0], -1)
    {x} / len({x}) | {x}.T
""")
OPERATIONS = {
    "tensor": ARITHMETIC + MOVES + TO_ARRAYS + choices("""
        {x}.float() | {x}.float() | {x}.long() | {x}.double() | {x}.half() | {x}.int() | {x}.bool()
        {x}.to({torch_dtype}) | {x}.type({torch_dtype}) | {x}.clone() | {x}.detach() | {x}.numpy()
        {x}.contiguous() | {x}.unsqueeze(0) | {x}.unsqueeze(-1) | {x}.view(-1) | {x}.t()
        {x}.permute(2, 0, 1) | {x}.transpose(0, 1) | {x}.div({small}) | {x}.mul({small})
        {x}.sub({y}) | torch.cat([{x}, {y}]) | torch.cat(({x}, {x}), dim=-1)
        torch.stack([{x}, {y}]) | torch.stack([{x}, {x}], -1) | {x}.flip(0) | {x}.tolist()
    """),
    "array": ARITHMETIC + MOVES + TO_ARRAYS + LEGACY + choices("""
        {x}.astype({dtype}) | {x}.astype({dtype}) | {x}.astype({dtype}, copy=False) | {x}.copy()
        torch.from_numpy({x}) | torch.from_numpy({x}) | torch.from_numpy({x}).float() | {x}.ravel()
        {x}.transpose(2, 0, 1) | np.expand_dims({x}, 0) | np.concatenate([{x}, {y}])
        np.concatenate(({x}, {x}), axis=-1) | np.stack([{x}, {y}]) | np.stack([{x}, {x}], axis=-1)
        np.ascontiguousarray({x}) | {x}[::-1].copy() | np.float32({x}) | {x}.tolist()
    """),
    "0-d tensor": ARITHMETIC + TO_NUMBERS + choices("""
        {x}.item() | {x}.float() | {x}.long() | {x}.to({torch_dtype}) | {x}.unsqueeze(0)
        {x}.view(1) | {x}.numpy() | torch.stack([{x}, {y}]) | {x}.clone()
    """),
    "numpy number": ARITHMETIC + TO_ARRAYS + TO_NUMBERS + choices("""
        {x}.item() | {x}.astype({dtype}) | {x}.reshape(1) | {x}[None]
    """),
    "number": ARITHMETIC + TO_ARRAYS + TO_NUMBERS,
    "list": TO_ARRAYS * 2 + LEGACY + choices("""
        {x}[0] | {x}[-1] | {x}[1:] | {x} + {x} | {x} + [{small}] | {x} * 2 | len({x}) | list({x})
        tuple({x}) | [each * {small} for each in {x}] | torch.stack({x}) | np.stack({x})
    """),
    "dict": choices("""
        {x}["x"] | {x}["x"] | {x}["y"] | {x}.get("y") | {x}.get("z", {small}) | dict({x})
        {{**{x}, "i": i}} | {{key: torch.tensor(each) for key, each in {x}.items()}}
        list({x}.values())
    """),
    "series": choices("""
        {x}.values | {x}.to_numpy() | {x}.values.astype({dtype}) | {x}.to_numpy(dtype={dtype})
        {x}["x"] | {x}["y"] | {x}.x | {x}.iloc[1] | {x}[["y", "x"]].values | {x}.iloc[1:].values
    """),
    "text": choices("{x} | self.classes[{x}] | self.classes.get({x}, -1) | len({x}) | {x} + '!'"),
}  # fmt: skip
# Whether these change the dataset depends on how {x} came about. A ";" starts a new line.
EDITS = choices("""
    {x} {edit} {small} | {x} {edit} {y} | {x}[0] = {small} | {x}[1:] = 0 | {x}[-1] {edit} {small}
    {x}.mul_({small}) | {x}.add_({y}) | {x}[{x} < 0] = 0 | {x}["y"] = i | {x}.append({small})
    {v} = {x} * 1; {v} {edit} {y} | {v} = {x}.copy(); {v}[0] = {y} | {x}.unsqueeze_(0)
    {v} = {x}.clone(); {v}[-1] = {scalar} | {v} = {x}.float(); {v} {edit} {small}
    {v} = {x}.float().div_(255) | {v} = {x}.astype({dtype}); {v} {edit} {small}
    {v} = np.asarray({x}, {dtype}); {v} {edit} {small} | {v} = {x}[1:]; {v} {edit} {small}
    {v} = {x}; {v} {edit} {small} | {v} = {x}.reshape(-1); {x} {edit} {small}
    {v} = torch.from_numpy({x}); {v} {edit} {small} | {v} = torch.tensor({x}); {v} {edit} {y}
    {v} = {x} + 1; {v}[1:] += {v}[:-1] | {v} = np.zeros(3); {v}[0] = {x}
    {v} = torch.zeros(4); {v}[i % 4] = {x} | {v} = {x}.pop("y")
""")
# What must not be batched, or only with care.
HAZARDS = choices("""
    if i == {row}:;    {x} = {x} * 2 | {v} = {x} + 1 if i % 97 == {row} else {x}
    if i in ({row}, 1000):;    raise KeyError(i) | assert i != {row} | assert i < len(self)
    if self.flags[i]:;    {x} = -{x} | {v} = self.flags[i] or {x} | {v} = not self.flags[i]
    {v} = {x} if {x} < 1000 else {x} * 0 | {v} = max({x}, -100) | {v} = min(i, 94)
    {v} = 0 if {x} != {x} else 1 | {v} = 1 if self.flags[i] is True else 0
    {v} = -1 if {x} is None else {x} | {v} = self.gaps[i] is None | {v} = {x} is {y}
    {v} = 1 if self.gaps[i] is not None else 0 | {v} = isinstance(self.gaps[i], int)
    {v} = type({x}) is int | {v} = type(i) is int | {v} = isinstance({x}, (float, np.ndarray))
    {v} = torch.is_tensor({x}) | {v} = hasattr({x}, "shape") | {v} = type({x}).__name__
    {v} = str(i) | {v} = f"row {{i}}" | {v} = "%d" % i | {v} = hash(i) | {v} = i in {{{row}}}
    {v} = {{{row}: 1}}.get(i, 0) | {v} = range(200)[i] | {v} = len(range(i))
    self.count += 1 | self.count += 1; {v} = self.count | self.last = i | self.log.append(i)
    self.memo[i] = 1 | {v} = self.memo.setdefault(i % 5, i) | self.tally[0] += 1
    self.tally += 1; {v} = {x} + self.tally[0] | {v} = next(self.ticks)
    type(self).reads += 1 | vars(self)["last"] = i | setattr(self, "last", i)
    global calls; calls += 1 | {v} = counted({x}) | nonlocal seen; seen += 1; {v} = seen
    history.append(i) | {v} = remembered(i) | {v} = self.ticking
    {v} = {x} + random.random() | {v} = {x} * np.random.rand() | {v} = torch.rand(2)
    {v} = torch.randint(9, ()) | {v} = {x} + torch.randn_like({x}) | np.random.rand()
    {v} = self.rng.integers(9) | {v} = torch.rand((), generator=self.generator)
    if random.random() < 0.02:;    {x} = {x} * 2 | torch.manual_seed(i)
    {v} = {x}.sum() | {v} = {x}.mean() | {v} = {x} - {x}.max() | {v} = {x}.std() | {v} = sum({x})
    {v} = {x}.cumsum(0) | {v} = {x}.argmax() | {v} = {x} @ {x} | {v} = np.exp({x} / 50)
    {v} = torch.sigmoid({x}) | {v} = {x} ** 0.3 | {v} = {x} ** 9 | {v} = round({x})
    {v} = {x}[{x} > -99] | {v} = i * 2**57 // 2**55 | {v} = (i + 2**53) / 3 | {v} = 1 // (i - {row})
    {v} = 1 / (i - {row}) | {v} = float(i << 60)
    try:;    {v} = self.gaps[i] + 1;except{caught}:;    {v} = -1
    try:;    {v} = 1 if self.flags[i] else 0;except{caught}:;    {v} = 0
    try:;    {v} = int({x});except{caught}:;    {v} = 0
    try:;    self.count += 1;except{caught}:;    pass
    try:;    {v} = random.random() < 0.02;except{caught}:;    {v} = False
    try:;    {v} = self.flags[i + 9];except{caught}:;    {v} = False
    try:;    {v} = {x} * 2;finally:;    self.count += 1
""")
RETURNS = choices("""
    {all} | {all} | {all} | {all}, i | ({all},) | [{all}] | {{{named}}} | {{{named}, "i": i}}
    dict(first={last}, rest=({all},)) | Pair({last}, [{all}]) | {all}, {last} | {all}, "text", 1.5
    tuple(each for each in [{all}]) | {{f"k{{n}}": each for n, each in enumerate([{all}])}}
""")
# These are written out only for a body that names them.
ATTRIBUTES = {
    "n": "3",
    "scale": "0.3",
    "single": "np.float32(0.3)",
    "double": "np.float64(0.3)",
    "zero_d": "torch.tensor(0.3, dtype=torch.float64)",
    "classes": '{{f"word {{n}}": n for n in range(7)}}',
    "flags": "rare([False] * ROWS, {row}, lambda _: True)",
    "gaps": "rare(list(range(ROWS)), {row}, lambda _: None)",
    "count": "0",
    "log": "[]",
    "memo": "{{}}",
    "tally": "np.zeros(2)",
    "ticks": "iter(range(10**6))",
    "rng": "np.random.default_rng(0)",
    "generator": "torch.Generator().manual_seed(0)",
}
ORDERS = choices("""
    order(0) | order(0).tolist() | torch.from_numpy(order(0)) | order(0).astype(np.uint8)
    order(0).astype(np.int32) | rare(order(0).tolist(), {row}, lambda _: -1)
    rare(order(0), {row}, lambda _: 1000) | rare(order(0).tolist(), {row}, lambda _: True)
""")
FUNCTIONS = {
    "scaled": "def scaled(value, by=2):\n    return value * by",
    "counted": "def counted(value):\n    global calls\n    calls += 1\n    return value",
    "remembered": "def remembered(i, kept=[]):\n    kept.append(i)\n    return len(kept)",
}
METHODS = {
    "shifted": "def shifted(self, value):\n    return value - offset",
    "ticking": "@property\ndef ticking(self):\n    type(self).reads += 1\n    return self.reads",
}
# What becomes of a list's one odd item, by what the items are.
ODDITIES = {
    "number": choices(
        "None | True | 0.5 | 7 | 2**63 | -(2**70) | np.int64(3) | np.float32(1) | '3'"
    ),
    "list": choices("None | item[:-1] | item * 2 | tuple(item) | [] | [0.5, *item[1:]]")
    + choices("[None, *item[1:]] | [*item[:-1], 2**64] | [*item[:-1], True] | np.array(item)"),
    "array": choices("None | item[None] | item.astype(np.float16) | item.tolist() | item[:1]")
    + choices("torch.tensor(item) | np.asfortranarray(item)"),
    "tensor": choices("None | item[None] | item.double() | item.numpy() | item[:1]")
    + choices("item.float().requires_grad_()"),
    "text": choices("None | 3 | b'word' | 'another'"),
    "dict": choices("None | {'x': item['x']} | {**item, 'z': 1} | {**item, 'y': None}")
    + choices("dict(reversed(item.items())) | {**item, 'y': 0.5}"),
}
PROGRAM = """\
{imports}
SCALE, calls = 1.5, 0
{functions}
def build(offset=2, seen=0):
    class Generated(torch.utils.data.Dataset):
        reads = 0

        def __init__(self):
{attributes}

        def __len__(self):
            return LENGTH
{methods}
        def __getitem__(self, i{default}):
{body}

    defaults = Generated.__getitem__.__defaults__
    return Generated(), lambda: [calls, seen, Generated.reads, defaults]
"""


class Body(NamedTuple):
    source: str  # its `build()` gives a dataset, and a function for the state that lies outside it
    has_hazard: bool


def generate(seed):
    return _Writer(seed).write()


def run(source):
    """What `build()` gives, in a namespace of its own."""
    namespace = {"__name__": "generated"}
    exec(source, namespace)
    return namespace["build"]()


def _kind_of(value):
    """Which operations suit a value, or None if it is of no further use."""
    if isinstance(value, torch.Tensor):
        return None if value.ndim > 3 else "tensor" if value.ndim else "0-d tensor"
    if isinstance(value, str):
        return "text"
    if isinstance(value, np.ndarray | np.generic):
        # torch's collate refuses arrays of other kinds and uint64 scalars, where ours may not.
        is_refused = value.dtype.kind not in "biuf" or (value.dtype == "u8" and not value.ndim)
        if is_refused or value.ndim > 3:
            return None
        return "array" if value.ndim else "numpy number"
    if isinstance(value, list | tuple):
        return "list" if len(value) < 40 and all(map(_kind_of, value)) else None
    if isinstance(value, dict):
        return "dict" if all(map(_kind_of, value.values())) else None
    if isinstance(value, pd.Series):
        return "series"
    return "number" if isinstance(value, int | float) else None


class _Blanks(dict):
    """What fills a template. Anything that was not given is drawn anew for each blank."""

    def __init__(self, rng, **given):
        super().__init__(given)
        self.rng = rng

    def __missing__(self, name):
        text = self.rng.choice(FILLERS[name])
        return f"({text})" if name == "scalar" and " + " in text else text


class _Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        self.row = self.pick(RARE_ROWS)
        self.shape = self.pick(SHAPES)  # most columns share it, so that they can be combined
        self.lines, self.variables, self.unused, self.attributes = [], [], [], {}
        self.on_demand = {**ATTRIBUTES, "order": self.pick(ORDERS)}
        self.scope = {"i": TRIED_ROW, "SCALE": 1.5, "offset": 2, "calls": 0, "seen": 0}
        self.scope["history"], methods = [], {"__len__": lambda _: LENGTH, "reads": 0}
        exec("\n".join([IMPORTS, *FUNCTIONS.values()]), self.scope)
        exec("\n".join(METHODS.values()), self.scope, methods)
        self.scope["self"] = type("Trial", (), methods)()

    def write(self):
        for _ in range(self.pick([1, 1, 2, 2, 3])):
            while not self.read_column():
                pass
        kinds = [None] * self.pick([1, 1, 2, 2, 3, 4])
        has_hazard = self.chance(0.3)
        for templates in [EDITS] * self.chance(0.2) + [HAZARDS] * has_hazard:
            kinds.insert(self.rng.randint(0, len(kinds)), templates)
        for templates in kinds:
            any(self.operate(templates) for _ in range(20))
        return Body(self.program(), has_hazard)

    def chance(self, odds):
        return self.rng.random() < odds

    def numbers(self, shape, dtypes=DTYPES):
        awkward = self.pick(["", "", f", [{self.row}]", ", range(9, 90)"])
        return f"numbers({self.rng.randrange(99)}, {self.pick(dtypes)!r}, {shape}{awkward})"

    def column(self):
        """The source of a column, and of the ways to read it at {at} or over a {window}."""
        shape = self.shape if self.chance(0.7) else self.pick(SHAPES)
        reads = ["[{at}]"] * 5 + ["[{window}]"]
        kind = self.pick(["tensor"] * 3 + ["array"] * 3 + ["list"] * 4 + ["frame"])
        if kind == "list":
            return self.list_column(shape), reads + ["[{at}]"] * 5
        if kind == "frame":
            return self.frame(), choices("""
                .iloc[{at}] | .loc[{at}] | .iloc[{at}, 0] | .iloc[{at}, 1] | .loc[{at}, "y"]
                .values[{at}] | ["x"][{at}] | ["y"].iloc[{at}] | .x.values[{at}] | .at[{at}, "x"]
                .iloc[{at}, :2].values | .iloc[{window}].values | .loc[{window}, "x"].values
            """)
        reads += ["[{at}, :]", "[{at}, ..., -1]", "[{window}, 0]"] if shape else []
        if kind == "tensor":
            forms = ["{}"] * 5 + [
                "{}.bfloat16()",
                "{}.transpose(0, -1).contiguous().transpose(0, -1)",
            ]
            return self.pick(forms).format(f"torch.from_numpy({self.numbers(shape)})"), reads
        forms = ["{}"] * 4 + ["mapped({})", "mapped({})", "np.asfortranarray({})", "hdf5({})"]
        forms.append("{}.repeat(2, axis=0)[::2]")
        return self.pick(forms).format(self.numbers(shape, DTYPES + UNSIGNED)), reads

    def list_column(self, shape):
        kind, row_shape = self.pick([*ODDITIES, "number", "list"]), shape or (3,)
        source = {
            "number": self.pick(["{}.tolist()"] * 3 + ["list({})"]).format(self.numbers(())),
            "list": f"{self.numbers(row_shape)}.tolist()",
            "array": f"list({self.numbers(row_shape)})",
            "tensor": f"list(torch.from_numpy({self.numbers(row_shape)}))",
            "text": "words(0)",
            "dict": f"records(x=list({self.numbers(shape)}), y={self.numbers(())}.tolist())",
        }[kind]
        if self.chance(0.4):
            return f"rare({source}, {self.row}, lambda item: {self.pick(ODDITIES[kind])})"
        return source

    def frame(self):
        with_gap = f"pd.Series(rare(list(range(ROWS)), {self.row}, lambda _: None), dtype=object)"
        more = self.pick(["", "", ", 'z': words(0)", f", 'z': {self.numbers(())}"])
        second = with_gap if self.chance(0.1) else self.numbers(())
        index = self.pick(["", "", ".sample(frac=1, random_state=0)"])
        return f"pd.DataFrame({{'x': {self.numbers(())}, 'y': {second}{more}}}){index}"

    def read_column(self):
        name, (source, reads) = "abc"[len(self.variables)], self.column()
        self.define(name, source)
        read = self.pick(reads).format(at=self.pick(INDICES), window=self.pick(WINDOWS))
        return self.attempt(f"{{v}} = self.{name}{read}")

    def define(self, name, source):
        self.attributes[name] = source
        setattr(self.scope["self"], name, eval(source, self.scope))

    def operate(self, templates):
        x = self.pick(self.unused if self.chance(0.8) else self.variables)
        if not _kind_of(self.scope[x]):  # an attempt that failed may have edited it
            return False
        if templates is None:
            template = "{v} = " + self.pick(OPERATIONS[_kind_of(self.scope[x])])
        else:
            template = re.sub(r";( (?! ))?", "\n", self.pick(templates))
        y = self.pick([name for name in self.variables if name != x] or [x])
        return self.attempt(template, x=x, y=y, row=self.row)

    def attempt(self, template, **given):
        """Add a statement if it runs on the row that is tried, and leaves usable values."""
        new = f"v{len(self.variables)}"
        text = template.format_map(_Blanks(self.rng, v=new, **given))
        if "*=" in text and type(self.scope.get(given.get("x"))) is list:
            return False  # the dataset's own list would grow exponentially
        for name in re.findall(r"self\.(\w+)", text):
            if name in self.on_demand and name not in self.attributes:
                self.define(name, self.on_demand[name].format(row=self.row))
        code = compile(text.replace("nonlocal", "global"), "<trial>", "exec")
        before, made = dict(self.scope), [new] * ("{v}" in template)
        try:
            exec(code, self.scope)
            is_usable = all(_kind_of(self.scope[name]) for name in self.variables + made)
        except Exception:
            is_usable = False
        if not is_usable:
            self.scope.update(before)
            return False
        self.lines.append(text)
        if made and "\n" not in text:  # after an edit, both values are worth a look
            self.unused = [name for name in self.unused if name not in text]
        self.variables += made
        self.unused += made
        return True

    def program(self):
        names = self.unused + [self.pick(self.variables)] * self.chance(0.2)
        parts = [name + '["x"]' * (_kind_of(self.scope[name]) == "series") for name in names]
        named = ", ".join(f'"k{place}": {part}' for place, part in enumerate(parts))
        result = self.pick(RETURNS).format(all=", ".join(parts), named=named, last=parts[-1])
        body = "\n".join([*self.lines, f"return {result}"])
        attributes = [f"self.{name} = {source}" for name, source in self.attributes.items()]

        def used(definitions):
            return "".join(f"\n{text}\n" for name, text in definitions.items() if name in body)

        return PROGRAM.format(
            imports=IMPORTS,
            functions=used(FUNCTIONS),
            attributes=textwrap.indent("\n".join(attributes), " " * 12),
            methods=textwrap.indent(used(METHODS), " " * 8),
            default=", history=[]" * ("history" in body),
            body=textwrap.indent(body, " " * 12),
        )
