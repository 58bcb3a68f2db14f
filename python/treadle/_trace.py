"""Turns a Python function on scalars into statements of a spec, by running it on stand-ins."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from treadle._arrays import plain_number
from treadle._compose import Parameter, table
from treadle._dtypes import dtype_name
from treadle._errors import SpecError

#: The kinds of value, in the order in which they are promoted.
_KINDS = ("bool", "i32", "f32")


def _refuse(what: str) -> NoReturn:
    raise TypeError(what)


def _kind_of(dtype: Any) -> str:
    name = {bool: "bool", int: "i32", float: "f32"}.get(dtype) or dtype_name(dtype, "a value")
    return "bool" if name == "bool" else "i32" if name[0] in "iu" else "f32"


class Trace:
    """The `let` statements and the parameters that the traced functions need."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.parameters: list[Parameter] = []

    def let(self, expression: str, kind: str, natural: bool = False) -> "Value":
        name = f"t{len(self.statements)}"
        self.statements.append(f"let {name} = {expression}")
        return Value(self, name, kind, natural)

    def lift(self, value: Any) -> "Value":
        if isinstance(value, Value):
            if value.unindexed:
                _refuse("a captured tensor must be indexed down to one element")
            return value
        if hasattr(value, "__dlpack__"):
            if value.numel() != 1:
                _refuse(
                    f"a tensor of shape {list(value.shape)} must be indexed down to one element"
                )
            if value.ndim or value.is_cuda:
                return self.read(value, [0] * value.ndim)
            value = value.item()  # As in PyTorch, it is a number that goes with any device.
        number = value if isinstance(value, int | float) else plain_number(value)
        if number is None or number != number:
            _refuse(f"{value!r} is neither a number nor a tensor")
        kind = _kind_of(type(number))
        return Value(self, f"({str(number).lower()})", kind, kind == "i32" and number >= 0)

    def read(self, tensor: Any, indices: list[Any]) -> "Value":
        """An element of a captured tensor, which becomes a parameter."""
        if len(indices) > tensor.ndim:
            _refuse(f"a tensor with {tensor.ndim} axes has {len(indices)} indices")
        if len(indices) < tensor.ndim:
            return Value(self, "", "f32", unindexed=(tensor, indices))
        known = [parameter.name for parameter in self.parameters if parameter.value is tensor]
        name = known[0] if known else f"captured{len(self.parameters)}"
        if not known:
            self.parameters.append(table(name, tensor))
        places = []
        for axis, index in enumerate([self.lift(index) for index in indices]):
            if index.kind != "i32":
                _refuse("an index must be an integer")
            wrapped = f"select({index.text} < 0, {index.text} + size({name}, {axis}), {index.text})"
            places.append(index.text if index.natural else wrapped)
        element = f"{name}[{', '.join(places)}]" if places else name
        kind = _kind_of(tensor.dtype)
        return self.let(f"f32({element})" if kind == "f32" else element, kind)

    def run(self, function: Callable[..., Any], kind: str, *arguments: "Value") -> str:
        """The expression for what `function` returns. An error is raised at the user's line."""
        try:
            result = self.lift(function(*arguments))
            if kind == "bool" and result.kind != "bool":
                _refuse("a mask must be a bool")
            return result.converted(kind)
        except Exception as cause:
            raise _located(function, cause) from cause


def _located(function: Callable[..., Any], cause: Exception) -> SpecError:
    packages = [os.path.dirname(sys.modules[name].__file__ or "") for name in ("treadle", "torch")]
    frames = traceback.extract_tb(cause.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(tuple(packages))]
    code = getattr(function, "__code__", None)
    defined = traceback.FrameSummary(code.co_filename, code.co_firstlineno, "") if code else None
    frame = users[-1] if users else defined
    if frame is None:
        return SpecError(f"cannot trace {function!r}: {cause}")
    error = SpecError(
        f"{frame.filename}:{frame.lineno}: cannot trace this: {cause}\n  {frame.line}"
    )
    error.file, error.line = frame.filename, frame.lineno
    return error


class Value:
    """Stands in for a tensor with no axes. Its operators and methods are those of `_OPERATIONS`."""

    def __init__(
        self,
        trace: Trace,
        text: str,
        kind: str,
        natural: bool = False,
        unindexed: tuple[Any, list[Any]] | None = None,
    ) -> None:
        self.trace, self.text, self.kind = trace, text, kind
        #: Known not to be negative, so that as an index it need not wrap around.
        self.natural = natural
        #: A captured tensor and the indices so far, if this is `x[i]` on the way to `x[i][j]`.
        self.unindexed = unindexed

    def converted(self, kind: str) -> str:
        return self.text if kind == self.kind else f"{kind}({self.text})"

    @property
    def dtype(self) -> Any:
        torch = sys.modules["torch"]
        return {"bool": torch.bool, "i32": torch.int32, "f32": torch.float32}[self.kind]

    device = "cpu"

    def __bool__(self) -> NoReturn:
        _refuse("`if`, `and`, `or`, `not` and chained comparisons need a value that only the "
                "kernel has; use torch.where, &, | and ~")  # fmt: skip

    def __float__(self) -> NoReturn:
        _refuse("only the kernel has this value; use torch's functions instead of math's")

    def __getitem__(self, indices: Any) -> "Value":
        tensor, earlier = self.unindexed or _refuse("a scalar cannot be indexed")
        return self.trace.read(tensor, earlier + _as_list(indices))

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name not in _OPERATIONS:
            raise AttributeError(f"the method {name} is not supported")
        return lambda *args, **kwargs: _apply(self.trace, name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> "Value":
        kwargs = kwargs or {}
        flat = [item for argument in (*args, *kwargs.values()) for item in _as_list(argument)]
        trace = next(item.trace for item in flat if isinstance(item, Value))
        name = function.__name__
        if name == "__getitem__":
            return trace.read(args[0], _as_list(args[1]))
        return _apply(trace, _DUNDERS.get(name.strip("_"), name), args, kwargs)


def _as_list(indices: Any) -> list[Any]:
    return list(indices) if isinstance(indices, tuple) else [indices]


def _apply(trace: Trace, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    if name not in _OPERATIONS:
        _refuse(f"torch.{name} is not supported")
    return _OPERATIONS[name](trace, *args, **kwargs)


def _operation(form: str, least: str, result: str | None = None, natural: bool = False) -> Any:
    """Promotes the operands to one kind, at least `least`, and puts them into `form`."""

    def apply(trace: Trace, *operands: Any) -> Value:
        values = [trace.lift(operand) for operand in operands]
        if len(values) != len({part[0] for part in form.split("{")[1:]}):
            _refuse(f"an operation has {len(values)} operands, which is not supported")
        kind = _KINDS[max([_KINDS.index(kind) for kind in [least, *[v.kind for v in values]]])]
        text = form.format(*[value.converted(kind) for value in values])
        return trace.let(text, result or kind, natural and all(value.natural for value in values))

    return apply


def _bitwise(symbol: str, word: str) -> Any:
    def apply(trace: Trace, left: Any, right: Any) -> Value:
        kinds = {trace.lift(left).kind, trace.lift(right).kind}
        if "f32" in kinds:
            _refuse(f"{symbol} needs bools or integers")
        spelling = word if kinds == {"bool"} else symbol
        return _operation(f"{{0}} {spelling} {{1}}", "bool")(trace, left, right)

    return apply


def _logical(form: str) -> Any:
    return lambda trace, *operands: _operation(form, "bool")(
        trace, *[_to(trace, operand, bool) for operand in operands]
    )


def _rounding(function: str) -> Any:
    rounded = _operation(f"{function}({{0}})", "f32")
    return lambda trace, x: rounded(trace, x) if trace.lift(x).kind == "f32" else x


def _invert(trace: Trace, x: Value) -> Value:
    return _operation("not {0}" if x.kind == "bool" else "~{0}", "bool")(trace, x)


def _to(trace: Trace, x: Any, dtype: Any = None, device: Any = None) -> Value:
    value = trace.lift(x)
    if dtype is None or isinstance(dtype, str) or type(dtype).__name__ == "device":
        return value
    kind = _kind_of(dtype)
    return value if kind == value.kind else trace.let(value.converted(kind), kind)


def _where(trace: Trace, condition: Any, input: Any, other: Any) -> Value:
    test = _to(trace, condition, bool).text
    return _operation(f"select({test}, {{0}}, {{1}})", "bool", natural=True)(trace, input, other)


def _clamp(trace: Trace, x: Any, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else _OPERATIONS["maximum"](trace, x, min)
    return x if max is None else _OPERATIONS["minimum"](trace, x, max)


def _divide(trace: Trace, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "floor"):
        _refuse(f"rounding_mode={rounding_mode!r} is not supported")
    return _OPERATIONS["floor_divide" if rounding_mode else "true_divide"](trace, x, y)


def _power(trace: Trace, x: Any, exponent: Any) -> Value:
    base, power = trace.lift(x), trace.lift(exponent)
    if "f32" in (base.kind, power.kind):
        return trace.let(f"{base.converted('f32')} ** {power.text}", "f32")
    if isinstance(exponent, int) and 0 < exponent <= 31:
        return trace.let(" * ".join([base.converted("i32")] * exponent), "i32")
    return trace.let(f"i32(round(f64({base.text}) ** {power.text}))", "i32")


def _filled(number: int) -> Any:
    def apply(trace: Trace, like: Value, size: Any = (), dtype: Any = None) -> Value:
        return trace.lift(
            {"bool": bool, "i32": int, "f32": float}[_kind_of(dtype or like.dtype)](number)
        )

    return apply


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_MATHS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid")

#: By the name of PyTorch's function or method.
_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{
        name: _operation(f"{{0}} {sign} {{1}}", "i32", "bool")
        for name, sign in _COMPARISONS.items()
    },
    **{name: _operation(f"{name}({{0}})", "f32") for name in _MATHS},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    "add": _operation("{0} + {1}", "i32", natural=True),
    "sub": _operation("{0} - {1}", "i32"),
    "mul": _operation("{0} * {1}", "i32", natural=True),
    "true_divide": _operation("{0} / {1}", "f32"),
    "floor_divide": _operation("{0} // {1}", "i32", natural=True),
    "remainder": _operation("{0} % {1}", "i32", natural=True),
    "div": _divide,
    "pow": _power,
    "neg": _operation("-{0}", "i32"),
    "abs": _operation("abs({0})", "i32"),
    "square": _operation("{0} * {0}", "i32"),
    "reciprocal": _operation("1 / {0}", "f32"),
    "relu": lambda trace, x, inplace=False: _clamp(trace, x, 0),
    "sign": _operation("select({0} > 0, 1, select({0} < 0, -1, 0))", "i32", "i32"),
    "log1p": _operation("log(1 + {0})", "f32"),
    "minimum": _operation("min({0}, {1})", "i32", natural=True),
    "maximum": _operation("max({0}, {1})", "i32", natural=True),
    "min": _operation("min({0}, {1})", "i32", natural=True),
    "max": _operation("max({0}, {1})", "i32", natural=True),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda trace, x, max: _clamp(trace, x, max=max),
    "where": _where,
    "masked_fill": lambda trace, x, mask, value: _where(trace, mask, value, x),
    "bitwise_and": _bitwise("&", "and"),
    "bitwise_or": _bitwise("|", "or"),
    "bitwise_xor": _bitwise("^", "^"),
    "bitwise_not": _invert,
    "bitwise_left_shift": _operation("{0} << {1}", "i32"),
    "bitwise_right_shift": _operation("{0} >> {1}", "i32"),
    "logical_and": _logical("{0} and {1}"),
    "logical_or": _logical("{0} or {1}"),
    "logical_xor": _logical("{0} ^ {1}"),
    "logical_not": _logical("not {0}"),
    "to": _to,
    "type_as": lambda trace, x, other: _to(trace, x, other.dtype),
    "bool": lambda trace, x: _to(trace, x, bool),
    "int": lambda trace, x: _to(trace, x, int),
    "long": lambda trace, x: _to(trace, x, int),
    "float": lambda trace, x: _to(trace, x, float),
    "new_ones": _filled(1),
    "new_zeros": _filled(0),
    "ones_like": _filled(1),
    "zeros_like": _filled(0),
}

#: Python's operators, without their underscores.
_DUNDERS = {
    **{name: name for name in (*_COMPARISONS, "add", "sub", "mul", "pow", "neg", "abs")},
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


def _add_operator(dunder: str, name: str) -> None:
    setattr(Value, f"__{dunder}__", lambda x, *others: _OPERATIONS[name](x.trace, x, *others))
    if dunder not in (*_COMPARISONS, "neg", "abs", "invert"):
        setattr(Value, f"__r{dunder}__", lambda x, other: _OPERATIONS[name](x.trace, other, x))


for _dunder, _name in _DUNDERS.items():
    _add_operator(_dunder, _name)
# The method takes its condition second.
Value.where = lambda x, condition, other: _where(x.trace, condition, x, other)  # type: ignore[attr-defined]


def coordinates(trace: Trace) -> list[Value]:
    """FlexAttention's `b, h, q_idx, kv_idx`."""
    return [Value(trace, text, "i32", True) for text in ("request", "q.head", "q.row", "k.pos")]
