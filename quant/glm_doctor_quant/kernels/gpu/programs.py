"""The Triton programs. `width` is a row's bytes, GROUP is the group size or 0, and all sums are fp32."""

# Triton reads these functions' source, and takes annotations for its own.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def _to_float(field, BITS: tl.constexpr):
    """The signed integer in the low bits. Put in the mantissa of 2**23, since a GPU's own conversion is slow."""
    sign: tl.constexpr = 1 << (BITS - 1)
    return ((field & (2 * sign - 1)) ^ (0x4B000000 + sign)).to(tl.float32, bitcast=True) - (8388608.0 + sign)


@triton.jit
def _codes(
    packed, row, first_column, rows, width, stride, BITS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr
):
    """These rows' codes as [row, column], and zeros outside the matrix. A thread reads up to `RUN` columns at once."""
    byte = first_column // (8 // BITS) + tl.arange(0, COLUMNS * BITS // 8)
    byte = tl.max_contiguous(tl.multiple_of(byte, RUN * BITS // 8), RUN * BITS // 8)
    inside = (row[:, None] < rows) & (byte[None, :] < width)
    fields = tl.load(packed + row[:, None].to(tl.int64) * stride + byte[None, :], inside, 0).to(tl.int32)
    if BITS == 4:  # noqa: SIM108
        codes = tl.interleave(_to_float(fields >> 4, 4), _to_float(fields, 4))
    else:
        codes = _to_float(fields, 8)
    return codes


@triton.jit
def _scaled(codes, scales, row, first_column, rows, groups, stride, GROUP: tl.constexpr):
    """`codes` from that column on, each times its own scale. A row has `groups` scales, `stride` before the next's."""
    if GROUP:
        ROWS: tl.constexpr = codes.shape[0]
        COLUMNS: tl.constexpr = codes.shape[1]
        RUN: tl.constexpr = GROUP if GROUP < COLUMNS else COLUMNS  # both are powers of two
        group = first_column // GROUP + tl.arange(0, COLUMNS // RUN)
        inside = (row[:, None] < rows) & (group[None, :] < groups)
        scale = tl.load(scales + row[:, None].to(tl.int64) * stride + group[None, :], inside, 0.0).to(tl.float32)
        weights = tl.reshape(tl.reshape(codes, (ROWS, COLUMNS // RUN, RUN)) * scale[:, :, None], (ROWS, COLUMNS))
    else:
        weights = codes * tl.load(scales + row, row < rows, 0.0).to(tl.float32)[:, None]
    return weights


@triton.jit
def decode(
    x,
    packed,
    scales,
    y,
    rows,
    width,
    groups,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One token by a few rows. A row block's tokens run next to each other, and so share its bytes in the cache."""
    token, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = width * (8 // BITS)
    # A thread takes the columns of 16 bytes of activations, or the two would have to meet in shared memory.
    run: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(x + token * columns + column[None, :], column[None, :] < columns, 0.0).to(tl.float32)
        weights = _codes(packed, row, first, rows, width, width, BITS, COLUMNS, run)
        if GROUP:
            weights = _scaled(weights, scales, row, first, rows, groups, groups, GROUP)
        sums += weights * values
    result = tl.sum(sums, 1)
    if not GROUP:  # one scale a row is applied once, to the sum
        result *= tl.load(scales + row, row < rows, 0.0).to(tl.float32)
    tl.store(y + token * rows + row, result.to(y.dtype.element_ty), row < rows)


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x,
    packed,
    scales,
    y,
    tokens,
    rows,
    width,
    groups,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """Prefill or backward on tensor cores, unpacking on the way."""
    token, first_output = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * OUTPUTS
    output = first_output + tl.arange(0, OUTPUTS)
    if BACKWARD:
        inputs, outputs = rows, width * (8 // BITS)
    else:
        inputs, outputs = width * (8 // BITS), rows
    sums = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for first in range(0, inputs, INPUTS):
        input = first + tl.arange(0, INPUTS)
        inside = (token[:, None] < tokens) & (input[None, :] < inputs)
        values = tl.load(x + token[:, None] * inputs + input[None, :], inside, 0.0)
        if BACKWARD:
            weights = _codes(packed, input, first_output, rows, width, width, BITS, OUTPUTS, OUTPUTS)
            weights = _scaled(weights, scales, input, first_output, rows, groups, groups, GROUP)
        else:
            weights = _codes(packed, output, first, rows, width, width, BITS, INPUTS, INPUTS)
            if GROUP:
                weights = _scaled(weights, scales, output, first, rows, groups, groups, GROUP)
            weights = tl.trans(weights)
        sums = tl.dot(values, weights.to(values.dtype), sums)
    if not BACKWARD and not GROUP:
        sums *= tl.load(scales + output, output < rows, 0.0).to(tl.float32)[None, :]
    inside = (token[:, None] < tokens) & (output[None, :] < outputs)
    tl.store(y + token[:, None] * outputs + output[None, :], sums.to(y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def unpack(
    packed,
    scales,
    weights,
    rows,
    width,
    stride,
    groups,
    scale_stride,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A tile of bytes to float weights."""
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    column, columns = first + tl.arange(0, COLUMNS), width * (8 // BITS)
    run: tl.constexpr = 128 // weights.dtype.element_ty.primitive_bitwidth
    values = _codes(packed, row, first, rows, width, stride, BITS, COLUMNS, run)
    values = _scaled(values, scales, row, first, rows, groups, scale_stride, GROUP)
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(
        weights + row[:, None].to(tl.int64) * columns + column[None, :], values.to(weights.dtype.element_ty), inside
    )
