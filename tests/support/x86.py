"""x86's instructions as Intel's manual defines them, in portable code, so that any CPU can run the kernels of any other."""

from llvmlite import ir

from glm_doctor_quant.kernels.cpu.vectors import I8, I16, I32, Value


def sum_neighbours(values, count):
    parts = [values.pick(range(start, values.count, count)) for start in range(count)]
    return sum(parts[1:], parts[0])


def byte_products(unsigned, signed):
    return unsigned.view(I8).convert("zext", I32) * signed.view(I8).convert("sext", I32)


def permute(table, indices):
    builder, result = table.builder, table.ir
    for lane in range(table.count):
        element = builder.extract_element(table.ir, (indices.lane(lane) & (table.count - 1)).ir)
        result = builder.insert_element(result, element, I32(lane))
    return Value(builder, result)


INSTRUCTIONS = {
    ("permvar",): permute,
    ("dpbf16ps",): lambda total, a, b: total + sum_neighbours(a.view(I16).widen() * b.view(I16).widen(), 2),
    ("vpdpbusd",): lambda total, a, b: total + sum_neighbours(byte_products(a, b), 4),
    ("pmadd.ub.sw", "pmaddubs.w"): lambda a, b: (
        sum_neighbours(byte_products(a, b), 2).at_least(-32768).at_most(32767).convert("trunc", I16)
    ),
    ("pmadd.wd", "pmaddw.d"): lambda a, b: sum_neighbours(a.convert("sext", I32) * b.convert("sext", I32), 2),
}


def as_function(name, instruction, operands, result):
    """A call, since writing the instruction out at each use takes many times longer to compile."""
    builder, values = operands[0].builder, [operand.ir for operand in operands]
    name = f"emulated.{name}.{operands[0].count}"
    if name not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(result.ir.type, [value.type for value in values]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        inside = ir.IRBuilder(function.append_basic_block())
        inside.ret(instruction(*(Value(inside, argument) for argument in function.args)).ir)
    return Value(builder, builder.call(builder.module.globals[name], values))


def emulate(monkeypatch):
    real = Value.call

    def call(value, intrinsic, *others, result=None):
        for names, instruction in INSTRUCTIONS.items():
            if any(name in intrinsic for name in names):
                return as_function(names[0], instruction, (value, *others), value.view(result or value.element))
        return real(value, intrinsic, *others, result=result)

    monkeypatch.setattr(Value, "call", call)
    monkeypatch.setattr(Value, "pinned", lambda value: value)
