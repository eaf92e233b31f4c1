"""lax's elementwise functions on real numbers, for one lane of a GPU and for the interpreter.

The GPU's follow XLA where LLVM would leave a result undefined, so that the two backends agree.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

Emitter = Callable[..., ir.Value]


def _fusing(instruction: Emitter) -> Emitter:
    """Lets a product join its sum in one instruction, as XLA does."""
    return lambda a, b: instruction(a, b, fastmath=arith.FastMathFlags.contract)


def _compare(instruction: Emitter, predicates: type, names: str) -> dict[str, Emitter]:
    pairs = zip(("eq", "ne", "lt", "le", "gt", "ge"), names.split(), strict=True)
    return {ours: functools.partial(instruction, getattr(predicates, name)) for ours, name in pairs}


def _equals(x: ir.Value, number: int) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, x, utils.c(number, x.type))


def _divide(instruction: Emitter, signed: bool, remainder: bool) -> Emitter:
    def emit(a: ir.Value, b: ir.Value) -> ir.Value:
        by_zero = unsafe = _equals(b, 0)
        if signed:  # The least number over -1 wraps around to itself.
            wraps = arith.andi(_equals(a, -(2 ** (a.type.width - 1))), _equals(b, -1))
            unsafe = arith.ori(by_zero, wraps)
        result = instruction(a, arith.select(unsafe, utils.c(1, b.type), b))
        return arith.select(by_zero, a if remainder else utils.c(-1, a.type), result)

    return emit


def _shift(instruction: Emitter) -> Emitter:
    def emit(x: ir.Value, count: ir.Value) -> ir.Value:
        most = utils.c(x.type.width - 1, x.type)
        shifted = instruction(x, arith.minui(count, most))
        too_far = arith.cmpi(arith.CmpIPredicate.ugt, count, most)
        return arith.select(too_far, instruction(shifted, utils.c(1, x.type)), shifted)

    return emit


_SAME_NAME = (
    "exp exp2 expm1 log log1p sqrt rsqrt cbrt sin cos tan asin acos atan atan2 sinh cosh tanh "
    "asinh acosh atanh erf erfc floor ceil round"
)
_FLOAT: dict[str, Emitter] = {
    **{name: getattr(math, name) for name in _SAME_NAME.split()},
    **_compare(arith.cmpf, arith.CmpFPredicate, "OEQ UNE OLT OLE OGT OGE"),
    "add": _fusing(arith.addf),
    "sub": _fusing(arith.subf),
    "mul": _fusing(arith.mulf),
    "div": arith.divf,
    "neg": arith.negf,
    "abs": math.absf,
    "pow": math.powf,
    "min": arith.minimumf,
    "max": arith.maximumf,
    "round_to_even": math.roundeven,
}
_INTEGER: dict[str, Emitter] = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "neg": lambda x: arith.subi(utils.c(0, x.type), x),
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "not": lambda x: arith.xori(x, utils.c(1 if x.type.width == 1 else -1, x.type)),
    "shift_left": _shift(arith.shli),
    "shift_right_logical": _shift(arith.shrui),
    "shift_right_arithmetic": _shift(arith.shrsi),
    "population_count": math.ctpop,
    "clz": math.ctlz,
}
_SIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_compare(arith.cmpi, arith.CmpIPredicate, "eq ne slt sle sgt sge"),
    "div": _divide(arith.divsi, signed=True, remainder=False),
    "rem": _divide(arith.remsi, signed=True, remainder=True),
    "abs": lambda x: arith.maxsi(x, _INTEGER["neg"](x)),
    "min": arith.minsi,
    "max": arith.maxsi,
}
_UNSIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_compare(arith.cmpi, arith.CmpIPredicate, "eq ne ult ule ugt uge"),
    "div": _divide(arith.divui, signed=False, remainder=False),
    "rem": _divide(arith.remui, signed=False, remainder=True),
    "min": arith.minui,
    "max": arith.maxui,
}

# Named as their primitives are. "select" takes (condition, if false, if true).
FUNCTIONS = {*_FLOAT, *_SIGNED, "select", "convert_element_type", "bitcast_convert_type"}


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.floating)


def _convert(x: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    single, to = np.dtype(np.float32), utils.dtype_to_ir_type(target)
    if source == target:
        return x
    if _is_float(source) and source.itemsize == 2:
        return _convert(arith.extf(ir.F32Type.get(), x), single, target)
    if target == np.bool_:
        return emit("ne", source, target, x, utils.c(0, x.type))
    if _is_float(source) and _is_float(target):
        return (arith.extf if target.itemsize > source.itemsize else arith.truncf)(to, x)
    if _is_float(source):
        saturating = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat"
        return llvm.call_intrinsic(to, saturating, [x], [], [])
    if _is_float(target) and target.itemsize == 2:
        return arith.truncf(to, _convert(x, source, single))
    if _is_float(target):
        return (arith.sitofp if source.kind == "i" else arith.uitofp)(to, x)
    if ir.IntegerType(to).width > x.type.width:
        return (arith.extsi if source.kind == "i" else arith.extui)(to, x)
    return x if to == x.type else arith.trunci(to, x)


def emit(function: str, source: np.dtype, target: np.dtype, *operands: ir.Value) -> ir.Value:
    """`source` is the operands' type, and `target` the result's."""
    if function == "select":
        return arith.select(operands[0], operands[2], operands[1])
    if function == "bitcast_convert_type":
        return arith.bitcast(utils.dtype_to_ir_type(target), *operands)
    if function == "convert_element_type":
        return _convert(operands[0], source, target)
    if not _is_float(source):
        return (_SIGNED if source.kind == "i" else _UNSIGNED)[function](*operands)
    wide = source if source.itemsize > 2 else np.dtype(np.float32)
    result = _FLOAT[function](*(_convert(x, source, wide) for x in operands))
    return result if target == np.bool_ else _convert(result, wide, target)


def interpret(function: str, target: np.dtype, *operands: jax.Array) -> jax.Array:
    if function == "select":
        return lax.select_n(*operands)
    if function == "round_to_even":
        return lax.round(operands[0], lax.RoundingMethod.TO_NEAREST_EVEN)
    if function == "mul" and _is_float(target):
        # XLA may compute a value twice, and fuse a product with its sum in only one of them.
        product = lax.mul(*operands)
        return lax.select(lax.ne(product, product), lax.full_like(product, np.nan), product)
    if function.endswith("_type"):
        return getattr(lax, function)(*operands, target)
    bitwise = function in ("and", "or", "xor", "not")
    return getattr(lax, f"bitwise_{function}" if bitwise else function)(*operands)
