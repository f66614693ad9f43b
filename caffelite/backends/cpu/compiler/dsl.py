"""The language that kernels are written in: Python that runs once, at compile time, and emits LLVM vector IR.

A `Value` is a number or a vector that exists when the kernel runs. `for i in loop(n)` and `with when(c)` emit control
flow, while Python's own `for` and `if` unroll and specialise. Pointers and offsets count elements, not bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, get_type_hints

from llvmlite import ir

from caffelite.backends.cpu.target import LANES, TARGET

F32, F64, I32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, I64])

# Field types of a kernel's arguments. The planner fills in sizes, tensors and tables; the kernel sees IR values.
Int = Annotated[Any, None]
Floats = Annotated[Any, F32]
Doubles = Annotated[Any, F64]
Ints = Annotated[Any, I64]

builder: Any = None  # one kernel compiles at a time


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _like(kind: Any, element: Any) -> Any:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def constant(number: float, element: Any = None, width: int = 1) -> Value:
    element = element or (F32 if isinstance(number, float) else I64)
    scalar = element(int(number) if isinstance(element, ir.IntType) else float(number))
    return Value(scalar if width == 1 else ir.Constant(ir.VectorType(element, width), [scalar] * width))


def _value(number: Any) -> Value:
    return number if isinstance(number, Value) else constant(number)


def _matched(*operands: Any) -> list[Any]:
    """IR values of one type: Python numbers take the others' type, and scalars spread over their lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [_value(operands[0])]
    element, width = _element(values[0].ir.type), max(value.width for value in values)
    return [(o.spread(width) if isinstance(o, Value) else constant(o, element, width)).ir for o in operands]


def _arithmetic(integer: str, real: str = "", reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = _matched(other, self) if reflected else _matched(self, other)
        if self.is_real:
            return Value(getattr(builder, real)(*operands, flags=["contract"]))
        return Value(getattr(builder, integer)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        ordered = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((ordered if self.is_real else builder.icmp_signed)(symbol, *_matched(self, other)))

    return apply


class Value:
    def __init__(self, value: Any) -> None:
        self.ir = value

    @property
    def width(self) -> int:
        return getattr(self.ir.type, "count", 1)

    @property
    def is_real(self) -> bool:
        return not isinstance(_element(self.ir.type), ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of numbers that are not negative
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def is_below(self, limit: Value) -> Value:
        """Whether an integer is at least 0 and less than the limit."""
        return Value(builder.icmp_unsigned("<", self.ir, limit.ir))

    def __neg__(self) -> Value:
        return Value(builder.fneg(self.ir)) if self.is_real else 0 - self

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known at compile time; use when() or select()")

    def spread(self, width: int) -> Value:
        if self.width == width:
            return self
        vector = ir.VectorType(self.ir.type, width)(ir.Undefined)
        return shuffle(Value(builder.insert_element(vector, self.ir, I32(0))), Value(vector), [0] * width)

    def lane(self, index: int) -> Value:
        return Value(builder.extract_element(self.ir, I32(index))) if self.width > 1 else self

    def convert(self, instruction: str, element: Any) -> Value:
        """Apply one of LLVM's casts, such as bitcast, sitofp or fpext, to each lane."""
        return Value(getattr(builder, instruction)(self.ir, _like(self.ir.type, element)))

    def pointer(self, element: Any = F32) -> Pointer:
        return Pointer(builder.inttoptr(self.ir, element.as_pointer()), element)


class Pointer:
    def __init__(self, value: Any, element: Any) -> None:
        self.ir, self.element = value, element
        self._alignment = min(4, getattr(element, "width", 32) // 8)

    def __add__(self, offset: Any) -> Pointer:
        is_zero = isinstance(offset, int) and offset == 0
        return type(self)(self.ir if is_zero else builder.gep(self.ir, [_value(offset).ir]), self.element)

    def __getitem__(self, offset: Any) -> Value:
        return (self + offset).load(1)

    def __setitem__(self, offset: Any, value: Any) -> None:
        (self + offset).store(value if isinstance(value, Value) else constant(value, self.element))

    def _as(self, width: int) -> Any:
        return self.ir if width == 1 else builder.bitcast(self.ir, ir.VectorType(self.element, width).as_pointer())

    def load(self, width: int = LANES) -> Value:
        return Value(builder.load(self._as(width), align=self._alignment))

    def store(self, value: Value) -> None:
        builder.store(value.ir, self._as(value.width), align=self._alignment)

    def stream(self, value: Value) -> None:
        """Store a vector at a multiple of its size, past the caches, which spares reading the line first."""
        store = builder.store(value.ir, self._as(value.width), align=4 * value.width)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    def gather(self, offsets: Sequence[Any]) -> Value:
        return vector_of([self[offset] for offset in offsets])

    def prefetch(self, to_write: bool = False) -> None:
        """`to_write` also takes the line from other cores, which the store would otherwise wait for."""
        address = builder.bitcast(self.ir, ir.IntType(8).as_pointer())
        intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(int(to_write)), I32(2), I32(1))

    @property
    def address(self) -> Value:
        return Value(builder.ptrtoint(self.ir, I64))


class Variable:
    """A value that changes inside loops. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        with builder.goto_entry_block():
            self.slot = builder.alloca(_value(initial).ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder.load(self.slot))

    @value.setter
    def value(self, new: Any) -> None:
        builder.store(_value(new).ir, self.slot)


def local_array(count: int, element: Any = F32) -> Pointer:
    with builder.goto_entry_block():
        slot = builder.alloca(element, size=count)
        slot.align = 64
    return Pointer(slot, element)


def intrinsic(name: str, result: Any, *operands: Any) -> Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(function, operands))


def math(name: str, *operands: Any) -> Value:
    """One of LLVM's float32 functions that every target has an instruction for: sqrt, fabs, fmuladd, copysign."""
    matched = _matched(*operands)
    width = Value(matched[0]).width
    return intrinsic(f"llvm.{name}.{f'v{width}' if width > 1 else ''}f32", matched[0].type, *matched)


def fma(a: Any, b: Any, c: Any) -> Value:
    return math("fmuladd", a, b, c)


def select(condition: Value, if_true: Any, if_false: Any) -> Any:
    if isinstance(if_true, Pointer):
        return type(if_true)(builder.select(condition.ir, if_true.ir, if_false.ir), if_true.element)
    choices = [Value(choice) for choice in _matched(if_true, if_false)]
    width = max(condition.width, choices[0].width)
    return Value(builder.select(condition.ir, *(choice.spread(width).ir for choice in choices)))


def least(a: Any, b: Any) -> Value:
    """The smaller one, or `a` if either is NaN."""
    return select(b < a, b, a)


def most(a: Any, b: Any) -> Value:
    """The larger one, or `a` if either is NaN."""
    return select(b > a, b, a)


def zeros(width: int = LANES) -> Value:
    return constant(0.0, F32, width)


def vector_of(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = ir.VectorType(scalars[0].ir.type, len(scalars))(None)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.ir, I32(index))
    return Value(vector)


def first_lanes(vector: Value, count: Value) -> Value:
    """The vector with zeros from lane `count` on, where it was loaded from past the end of its array."""
    lanes = vector_of([constant(lane, I32) for lane in range(vector.width)])
    return select(lanes < count.convert("trunc", I32), vector, 0.0)


def store_first(target: Pointer, vector: Value, room: Value) -> None:
    """Store as many lanes as there is room for. Masked stores are slow on some processors, so this is a branch."""
    for fits in either(room >= vector.width):
        if fits:
            target.store(vector)
        else:
            (lanes := local_array(vector.width)).store(vector)
            for lane in loop(room):
                target[lane] = lanes[lane]


@cache
def _lane_numbers(lanes: tuple[int, ...]) -> Any:
    return ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    return Value(builder.shuffle_vector(a.ir, b.ir, _lane_numbers(tuple(lanes))))


def fold_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.width > 2:
        half = vector.width // 2
        vector = combine(shuffle(vector, vector, range(half)), shuffle(vector, vector, range(half, 2 * half)))
    return combine(vector.lane(0), vector.lane(1))


def nonzero_bits(values: Pointer, count: Value) -> Value:
    """A word that marks which of the first 1 to 64 floats, or pairs of bfloat16, are not zero. It loads all 64."""
    marks = (values.load(64).convert("bitcast", I32) & 0x7FFFFFFF).differs(0)
    return Value(builder.bitcast(marks.ir, I64)) & (constant(-1) >> (64 - count))


def bit_count(bits: Value) -> Value:
    return intrinsic("llvm.ctpop.i64", I64, bits.ir)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping off-diagonal blocks of doubling size."""
    rows, size, block = list(rows), len(rows), 1
    while block < size:
        low = [size + lane - block if lane & block else lane for lane in range(size)]
        high = [size + lane if lane & block else lane + block for lane in range(size)]
        for upper in (row for row in range(size) if not row & block):
            pair = rows[upper], rows[upper + block]
            rows[upper], rows[upper + block] = shuffle(*pair, low), shuffle(*pair, high)
        block *= 2
    return rows


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    with builder.inside_loop(test):
        builder.cbranch(condition().ir, body, after)
        builder.position_at_end(body)
        yield
    # Loops are unrolled and vectorised by hand. LLVM's own attempts only add compile time and spills.
    module = builder.module
    hints = [module.add_metadata(["llvm.loop.unroll.disable"]), module.add_metadata(["llvm.loop.isvectorized", I32(1)])]
    identity = module.add_metadata([f"loop {len(module.metadata)}"])
    identity.operands = (identity, *hints)
    builder.branch(test).metadata["llvm.loop"] = identity
    builder.position_at_end(after)


def loop(start: Any, stop: Any = None, step: Any = 1) -> Iterator[Value]:
    """Like `range` with a positive step, but the body is emitted once and repeats at run time."""
    start, stop = (0, start) if stop is None else (start, stop)
    counter = Variable(start)
    with while_(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def spans(total: Any, size: Any, start: Any = 0) -> Iterator[tuple[Value, Value]]:
    """The start and length of each piece of at most `size`."""
    for first in loop(start, total, size):
        yield first, least(total - first, size)


def set_bits(bits: Value) -> Iterator[Value]:
    """A loop over the positions of a word's ones, from the lowest."""
    left = Variable(bits)
    with while_(lambda: left.value.differs(0)):
        yield intrinsic("llvm.cttz.i64", I64, left.value.ir, ir.IntType(1)(1))
        left.value &= left.value - 1


def share(total: Any, parts: Any, index: Value) -> tuple[Value, Value]:
    """The start and end of one of `parts` nearly equal ranges."""
    return index * total // parts, (index + 1) * total // parts


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder.if_then(condition.ir):
        yield


def either(condition: Value) -> Iterator[bool]:
    """Emit the body twice: for a condition that holds, and for one that does not."""
    with builder.if_else(condition.ir) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False


def settled(vector: Value) -> Value:
    """The same vector, computed before any later load. Left alone, the scheduler hoists loads until a tile spills."""
    if vector.width > TARGET.native.lanes:
        return vector
    constraints = f"={'v' if TARGET.is_x86 else 'w'},0,~{{memory}}"
    return Value(builder.asm(ir.FunctionType(vector.ir.type, [vector.ir.type]), "", constraints, [vector.ir], True))


def call(function: Value, *operands: Any) -> None:
    """Run another kernel, given its address."""
    words = [(o.address if isinstance(o, Pointer) else _value(o)).ir for o in (*operands, 0, 0)[:3]]
    builder.call(builder.inttoptr(function.ir, KERNEL_TYPE.as_pointer()), words)


@cache
def _field_types(record: type) -> list[Any]:
    return list(get_type_hints(record, include_extras=True).values())


def read_record(record: type, words: Pointer) -> Any:
    """Load a NamedTuple whose fields, nested ones included, are consecutive 64-bit words."""
    position = iter(range(1 << 16))

    def read(kind: Any) -> Any:
        if not hasattr(kind, "__metadata__"):
            return kind(*map(read, _field_types(kind)))
        word, element = words[next(position)], kind.__metadata__[0]
        return word if element is None else word.pointer(element)

    return read(record)


def write_record(record: tuple[Any, ...]) -> Pointer:
    """Put a NamedTuple on the stack, to hand it to another kernel."""

    def flat(field: Any) -> list[Any]:
        return [word for inner in field for word in flat(inner)] if isinstance(field, tuple) else [field]

    fields = flat(record)
    words = local_array(len(fields), I64)
    for index, field in enumerate(fields):
        words[index] = field.address if isinstance(field, Pointer) else field
    return words
