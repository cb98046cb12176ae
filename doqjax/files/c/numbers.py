"""The types, literals and operations of single numbers in C, with JAX's meaning."""

import re
from string import Template
from typing import Any

import numpy as np

from doqjax.files.c.source import Statement, enclosed


class Untranslatable(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the export to C cannot translate {what}. Write the function without it, or export to .jax. If the "
            "utility uses it, you can also export learn(quantizer, states), whose network does not call the utility"
        )


_TYPES = {
    "bool": "_Bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    "complex64": "cfloat",
    "complex128": "cdouble",
}


def type_name(dtype: Any) -> str:
    if str(dtype) not in _TYPES:
        raise Untranslatable(f"numbers of type {dtype}")
    return _TYPES[str(dtype)]


def literal(value: Any, in_table: bool = False) -> str:
    """The shortest text that gives this NumPy number exactly."""
    kind, size = value.dtype.kind, value.dtype.itemsize
    if kind == "c":
        parts = f"{literal(value.real)}, {literal(value.imag)}"
        return f"{{{parts}}}" if in_table else f"{type_name(value.dtype)}_of({parts})"
    if kind == "f":
        if not np.isfinite(value):
            return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return str(value) + "f" * (size == 4)
    if kind == "i" and value == np.iinfo(value.dtype).min:
        return f"{value + 1} - 1"  # C has no literal for it.
    return str(int(value)) + "u" * (kind == "u" and size >= 4)


# In these templates $T is the type, $R that of its real part, $f the suffix of math.h's functions, and $N the type
# as part of a name. {0}, {1} and {2} are operands, which get brackets unless they are a function's whole argument.
_ANY = {"select": "{0} ? {2} : {1}", "copy": "{0}"}
_ORDERED = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}", "square": "square_$N({0})"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
    **{"gt": "{0} > {1}", "ge": "{0} >= {1}", "clamp": "min_$N(max_$N({1}, {0}), {2})"},
    **{"max": "max_$N({0}, {1})", "min": "min_$N({0}, {1})", "sign": "sign_$N({0})"},
}
_IN_MATH_H = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log1p log2"
_REAL = {
    **{name: name + "$f({0})" for name in [*_IN_MATH_H.split(), "round", "rint", "sin", "sinh", "sqrt", "tan", "tanh"]},
    **{"abs": "fabs$f({0})", "pow": "pow$f({0}, {1})", "rem": "fmod$f({0}, {1})", "atan2": "atan2$f({0}, {1})"},
    **{"div": "{0} / {1}", "rsqrt": "1 / sqrt$f({0})", "logistic": "1 / (1 + exp$f(-{0}))"},
    **{"is_finite": "isfinite({0}) != 0", "nextafter": "nextafter$f({0}, {1})", "complex": "c$N_of({0}, {1})"},
    **{"before": "before_$N({0}, {1})", "lt_to": "before_$N({0}, {1})", "le_to": "!before_$N({1}, {0})"},
}
_WHOLE = {
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}", "before": "{0} < {1}"},
    **{name: name + "_$N({0}, {1})" for name in ("div", "rem", "shift_left", "shift_right_logical")},
    **{"shift_right_arithmetic": "shift_right_arithmetic_$N({0}, {1})", "abs": "abs_$N({0})"},
}
_TRUTH = {"and": "{0} && {1}", "or": "{0} || {1}", "xor": "{0} != {1}", "not": "!{0}", "before": "{0} < {1}"}
_COMPLEX = {
    **{name: "$N_" + name + "({0}, {1})" for name in ("add", "sub", "mul", "div", "eq", "pow")},
    **{name: "$N_" + name + "({0})" for name in ("neg", "conj", "abs", "square", "sign", "exp", "log", "sqrt")},
    **{"ne": "!$N_eq({0}, {1})", "real": "{0}.re", "imag": "{0}.im"},
}
_OPERATIONS = {"f": _ORDERED | _REAL, "i": _ORDERED | _WHOLE, "b": _ORDERED | _TRUTH, "c": _COMPLEX}

_ORDERED_HELPERS = """
$T square_$N($T a) { return a * a; }
$T sign_$N($T a) { return a > 0 ? 1 : a < 0 ? -1 : a; }
"""
_REAL_HELPERS = """
$T max_$N($T a, $T b) { return a > b || a != a ? a : b; }
$T min_$N($T a, $T b) { return a < b || a != a ? a : b; }
int before_$N($T a, $T b) { return a < b || (a == a && b != b); }
$T within_$N($T a, $T low, $T high) { return a != a ? 0 : a < low ? low : a > high ? high : a; }
"""
_WHOLE_HELPERS = """
$T max_$N($T a, $T b) { return a > b ? a : b; }
$T min_$N($T a, $T b) { return a < b ? a : b; }
$T abs_$N($T a) { return a < 0 ? -a : a; }
$T div_$N($T a, $T b) { return b ? a / b : ($T)-1; }
$T rem_$N($T a, $T b) { return b ? a % b : a; }
$T shift_left_$N($T a, $U b) { return b < $bits ? ($T)(($U)a << b) : 0; }
$T shift_right_logical_$N($T a, $U b) { return b < $bits ? ($T)(($U)a >> b) : 0; }
$T shift_right_arithmetic_$N($S a, $U b) { return ($T)(a >> (b < $bits ? b : $bits - 1)); }
"""
_COMPLEX_HELPERS = """
$T $N_of($R re, $R im) { $T z = {re, im}; return z; }
$T $N_add($T a, $T b) { return $N_of(a.re + b.re, a.im + b.im); }
$T $N_sub($T a, $T b) { return $N_of(a.re - b.re, a.im - b.im); }
$T $N_mul($T a, $T b) { return $N_of(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }
$T $N_neg($T a) { return $N_of(-a.re, -a.im); }
$T $N_conj($T a) { return $N_of(a.re, -a.im); }
$T $N_square($T a) { return $N_mul(a, a); }
$T $N_over($T a, $R b) { return $N_of(a.re / b, a.im / b); }
$T $N_polar($R size, $R angle) { return $N_of(size * cos$f(angle), size * sin$f(angle)); }
int $N_eq($T a, $T b) { return a.re == b.re && a.im == b.im; }
$R $N_abs($T a) { return hypot$f(a.re, a.im); }
$T $N_sign($T a) { return $N_abs(a) == 0 ? a : $N_over(a, $N_abs(a)); }
$T $N_div($T a, $T b) { return $N_over($N_mul(a, $N_conj($N_sign(b))), $N_abs(b)); }
$T $N_exp($T a) { return $N_polar(exp$f(a.re), a.im); }
$T $N_log($T a) { return $N_of(log$f($N_abs(a)), atan2$f(a.im, a.re)); }
$T $N_sqrt($T a) { return $N_polar(sqrt$f($N_abs(a)), atan2$f(a.im, a.re) / 2); }
$T $N_pow($T a, $T b) { return $N_abs(a) == 0 ? $N_of($N_abs(b) == 0, 0) : $N_exp($N_mul(b, $N_log(a))); }
"""


def _filled(template: str, dtype: np.dtype) -> str:
    name, bits = type_name(dtype), 8 * dtype.itemsize
    if dtype.kind in "fc":
        real = type_name(np.finfo(dtype).dtype)
        return Template(re.sub(r"\$N", name, template)).substitute(T=name, R=real, f="f" * (real == "float"))
    short = {"_Bool": "bool", "int": "int"}.get(name, dtype.name)
    words = {"T": name, "U": type_name(f"uint{bits}"), "S": type_name(f"int{bits}"), "bits": bits}
    return Template(re.sub(r"\$N", short, template)).substitute(words)


def helpers() -> list[Statement]:
    """The functions that operations call, for every type. Most are never called, and are dropped."""
    statements = []
    for dtype in map(np.dtype, _TYPES):
        if dtype.kind == "c":
            statements.append(Statement(_filled("typedef struct { $R re, im; } $T;", dtype), type_name(dtype)))
        own = {"c": _COMPLEX_HELPERS, "f": _ORDERED_HELPERS + _REAL_HELPERS}
        for line in filter(None, _filled(own.get(dtype.kind, _ORDERED_HELPERS + _WHOLE_HELPERS), dtype).splitlines()):
            statements.append(Statement(f"static {line}", line.split("(")[0].split()[-1]))
    return statements


def is_operation(name: str) -> bool:
    return any(name in table for table in [_ANY, *_OPERATIONS.values()])


def operation(name: str, dtype: np.dtype, *operands: str) -> str:
    """An operation on numbers of one type."""
    if dtype.kind == "b":
        name = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
    template = (_ANY | _OPERATIONS[dtype.kind.replace("u", "i")]).get(name)
    if template is None:
        raise Untranslatable(f"the operation {name} on numbers of type {dtype}")
    if name in ("eq", "ne", "lt", "le", "gt", "ge") and dtype.kind in "iub" and operands[0] == operands[1]:
        return str(int(name in ("eq", "le", "ge")))  # A compiler would warn of a comparison with itself.

    def operand(found: re.Match[str]) -> str:
        return operands[int(found[1])] if found[1] else enclosed(operands[int(found[2])])

    text = re.sub(r"(?:(?<=\()|(?<=, )|^)\{(\d)\}(?=[,)]|$)|\{(\d)\}", operand, _filled(template, dtype))
    wraps_round = dtype.kind in "iu" and dtype.itemsize < 4 and name in ("add", "sub", "mul", "neg", "not")
    return f"({type_name(dtype)}){enclosed(text)}" if wraps_round else text


def converted(number: str, old: np.dtype, new: np.dtype) -> str:
    if old == new:
        return number
    if new.kind == "b":
        return operation("ne", old, number, literal(old.type(0)))
    if old.kind == "c":
        real, imaginary = (operation(part, old, number) for part in ("real", "imag"))
        if new.kind == "c":
            return f"{type_name(new)}_of({real}, {imaginary})"
        return converted(real, np.finfo(old).dtype, new)
    if new.kind == "c":
        return f"{type_name(new)}_of({number}, 0)"
    if old.kind == "f" and new.kind != "f":  # Out of range, a cast has no defined result.
        low, high = old.type(np.iinfo(new).min), old.type(np.iinfo(new).max)
        high = high if int(high) == np.iinfo(new).max else np.nextafter(high, low)
        number = f"within_{type_name(old)}({number}, {literal(low)}, {literal(high)})"
    return f"({type_name(new)}){enclosed(number)}"
