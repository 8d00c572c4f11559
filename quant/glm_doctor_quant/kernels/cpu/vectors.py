"""Write LLVM's vector code as Python expressions. Numba's own loops do not reach the instructions that we need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Union

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
STORAGE = {"float32": F32, "float16": F16, "bfloat16": I16}
ROUNDER = 1.5 * 2**23  # adding this rounds half to even, and leaves the integer in the low bits
Operand = Union["Value", int, float]


@dataclass(frozen=True)
class Processor:
    lanes: int  # fp32 values in a register: 16 with AVX-512, 8 with AVX2, else 4
    registers: int
    has_bf16_dot: bool = False
    has_byte_dot: bool = False  # x86's VNNI


def bits_of(element: Any) -> int:
    return 32 if element == F32 else 16 if element == F16 else element.width


def size_of(dtype: str) -> int:
    return bits_of(STORAGE[dtype]) // 8


def _operator(for_integers: str, for_floats: str = "") -> Any:
    def apply(self: Value, other: Operand) -> Value:
        instruction = getattr(self.builder, for_floats if self.element == F32 else for_integers)
        return self._new(instruction(self.ir, self.like(other).ir))

    return apply


class Value:
    """A scalar or a vector. Integers are signed, and a scalar operand is repeated to a vector's length."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.count: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.element = value.type.element if self.count else value.type

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _operator("", "fdiv"), _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shift_in_zeros = _operator("shl"), _operator("ashr"), _operator("lshr")

    def compare(self, relation: str, other: Operand) -> Value:
        """NaN differs from everything, and is neither larger nor smaller."""
        floats = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        instruction = floats if self.element == F32 else self.builder.icmp_signed
        return self._new(instruction(relation, self.ir, self.like(other).ir))

    def unless(self, condition: Value, other: Operand) -> Value:
        return self._new(self.builder.select(condition.ir, self.like(other).ir, self.ir))

    def at_most(self, limit: Operand) -> Value:
        return self.like(limit).unless(self.compare("<", limit), self)

    def at_least(self, limit: Operand) -> Value:
        return self.like(limit).unless(self.compare(">", limit), self)

    def like(self, other: Operand) -> Value:
        if not isinstance(other, Value):
            return self._new(ir.Constant(self.ir.type, [other] * self.count if self.count else other))
        return other.repeat(self.count) if self.count and not other.count else other

    def repeat(self, count: int) -> Value:
        single = ir.Constant(ir.VectorType(self.element, 1), None)
        return self._new(self.builder.insert_element(single, self.ir, I32(0))).pick([0] * count)

    def pick(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """These lanes of this vector followed by `other`."""
        lanes = list(indices)
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self._new(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def lane(self, index: int) -> Value:
        return self._new(self.builder.extract_element(self.ir, I32(index)))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined into one scalar."""
        vector = self
        while (half := vector.count // 2) >= 1:
            vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
        return vector.lane(0)

    def convert(self, instruction: str, element: Any) -> Value:
        return self._new(getattr(self.builder, instruction)(self.ir, _type(element, self.count)))

    def view(self, element: Any) -> Value:
        """The same bits as other elements."""
        return self._new(
            self.builder.bitcast(self.ir, _type(element, self.count * bits_of(self.element) // bits_of(element)))
        )

    def call(self, intrinsic: str, *others: Value, result: Any = None) -> Value:
        """An LLVM intrinsic whose result has this value's size, and its elements unless `result` names others."""
        arguments = [self.ir, *(other.ir for other in others)]
        returned = self.ir.type if result is None else self.view(result).ir.type
        signature = ir.FunctionType(returned, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, intrinsic)
        return self._new(self.builder.call(function, arguments))

    def multiply_add(self, factor: Value, addend: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.count}f32", self.like(factor), addend)

    def rounded(self) -> Value:
        """A vector of fp32 below 2**22, as the nearest integers. A half goes to the even one."""
        return (self + ROUNDER).view(I32) - self.like(ROUNDER).view(I32)

    def pinned(self) -> Value:
        """On x86: this value, computed here. LLVM would reorder a long sum, and run out of registers for its parts."""
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return self._new(self.builder.asm(signature, "", "=v,0", [self.ir], side_effect=True))

    def look_up(self, indices: Value) -> Value:
        """With AVX-512: the lanes of this table that the low bits of `indices` name."""
        return self.call(f"llvm.x86.avx512.permvar.{'sf' if self.element == F32 else 'hi'}.512", indices)

    def widen(self) -> Value:
        """A stored float of any dtype, as fp32."""
        if self.element == I16:
            return (self.convert("zext", I32) << 16).view(F32)
        return self.convert("fpext", F32) if self.element == F16 else self

    def narrow(self, dtype: str) -> Value:
        """fp32 rounded to a dtype, half to even."""
        if dtype != "bfloat16":
            return self.convert("fptrunc", F16) if dtype == "float16" else self
        bits = self.view(I32)
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF).unless(self.compare("!=", self), 0x7FC00000)
        return rounded.shift_in_zeros(16).convert("trunc", I16)

    def load(self, element: Any, count: int = 0) -> Value:
        """Read from this address."""
        return self._new(self.builder.load(self._pointer(_type(element, count)), align=1))

    def store(self, value: Value) -> None:
        self.builder.store(value.ir, self._pointer(value.ir.type), align=1)

    def copy_from(self, source: Value, size: Value) -> None:
        """Copy so many bytes to this address."""
        cgutils.raw_memcpy(self.builder, self._pointer(I8), source._pointer(I8), size.ir, 1)

    def add_atomically(self, amount: Value) -> Value:
        """Add to the integer at this address, and give what it was."""
        return self._new(self.builder.atomic_rmw("add", self._pointer(I64), amount.ir, "monotonic"))

    def prefetch(self, level: int = 1) -> None:
        """Bring this address into the cache of that level. Harmless at any address."""
        pointer = self._pointer(I8)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0i8")
        self.builder.call(function, [pointer, I32(0), I32(4 - level), I32(1)])

    def _pointer(self, target: Any) -> Any:
        return self.builder.inttoptr(self.ir, target.as_pointer())

    def _new(self, value: Any) -> Value:
        return Value(self.builder, value)


class LoopVariable:
    """A value that changes in a loop."""

    def __init__(self, initial: Value) -> None:
        self.builder = initial.builder
        self.slot = cgutils.alloca_once_value(self.builder, initial.ir)

    def get(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.builder.store(value.ir, self.slot)


def stack_memory(beside: Value, size: int) -> Value:
    """The address of so many bytes on the stack."""
    builder = beside.builder
    with builder.goto_entry_block():
        pointer = builder.alloca(I8, size)
    pointer.align = 64
    return Value(builder, builder.ptrtoint(pointer, I64))


def zeroed_memory(beside: Value, size: int) -> Value:
    address = stack_memory(beside, size)
    cgutils.memset(beside.builder, address._pointer(I8), I64(size), 0)
    return address


def constant(beside: Value, element: Any, lanes: list[Any]) -> Value:
    return Value(beside.builder, ir.Constant(ir.VectorType(element, len(lanes)), lanes))


@contextmanager
def loop(start: Value | int, stop: Value, step: int = 1) -> Iterator[Value]:
    with cgutils.for_range_slice(stop.builder, stop.like(start).ir, stop.ir, I64(step), I64) as (index, _):
        yield Value(stop.builder, index)


@contextmanager
def cover(length: Value, step: int) -> Iterator[Value]:
    """Offsets of steps that cover `length >= step`. The last overlaps the one before, so as not to pass the end."""
    with loop(0, length, step) as offset:
        yield offset.at_most(length - step)


def _type(element: Any, count: int) -> Any:
    return ir.VectorType(element, count) if count else element
