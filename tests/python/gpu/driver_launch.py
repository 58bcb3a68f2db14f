"""Launches `--emit ptx` output as docs/formats.md says to, with the driver API and no Treadle."""

import ctypes
import operator
import re
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch


def _divide(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


#: Loosest first.
_OPERATORS = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: b and a - b * _divide(a, b)},
]
_FUNCTIONS = {"min": min, "max": max, "cdiv": lambda a, b: _divide(a + b - 1, b)}
_TOKEN = re.compile(r"given\(\w+\)|[\w$.]+(?:\[\d\])?|&&|\|\||[<>=!]=|\S")


def evaluate(formula: str, facts: dict[str, int]) -> int:
    """What `facts` lacks belongs to an argument that was left out, and is 0."""
    tokens = ["", *reversed(_TOKEN.findall(formula))]

    def before(closer: str) -> int:
        value = binary(0)
        if tokens[-1] == "?":
            tokens.pop()
            then, otherwise = before(":"), before(closer)
            return then if value else otherwise
        assert tokens.pop() == closer, formula
        return value

    def binary(level: int) -> int:
        if level == len(_OPERATORS):
            return operand()
        value = binary(level + 1)
        while tokens[-1] in _OPERATORS[level]:
            value = int(_OPERATORS[level][tokens.pop()](value, binary(level + 1)))
        return value

    def operand() -> int:
        token = tokens.pop()
        if token in ("-", "!"):
            return -operand() if token == "-" else int(not operand())
        if token == "(":
            return before(")")
        if token in _FUNCTIONS:
            tokens.pop()
            return _FUNCTIONS[token](before(","), before(")"))
        return int(token) if token.isdigit() else facts.get(token, 0)

    return before("")


def facts_of(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    facts = {}
    for name, tensor in tensors.items():
        facts[f"given({name})"] = 1
        facts[f"{name}.address"] = tensor.data_ptr()
        facts[f"{name}.itemsize"] = tensor.itemsize
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            facts[f"{name}.shape[{axis}]"] = size
            facts[f"{name}.stride[{axis}]"] = stride * tensor.itemsize if size > 1 else 0
    return facts


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_MAX_DYNAMIC_SHARED_BYTES, _CLUSTER_DIMENSION, _SWIZZLE_128B = 8, 4, 3
_UNSIGNED_OF_BYTES = {1: 0, 2: 1, 4: 2}


class Launcher:
    """A CUDA context must be current."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        self._driver = ctypes.CDLL(library)

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._driver, name)(*arguments)
        assert status == 0, f"{name} gave {status}"

    def _parameter(self, argument: dict[str, Any], facts: dict[str, int]) -> torch.Tensor:
        if argument["type"] != "tensor_map":
            dtype = {"i32": torch.int32, "i64": torch.int64}[argument["type"]]
            return torch.tensor(evaluate(argument["value"], facts), device="cpu").to(dtype)
        encoded = torch.zeros(256, dtype=torch.uint8, device="cpu")
        encoded = encoded[-encoded.data_ptr() % 128 :]
        rank = len(argument["extents"])
        self._call(
            "cuTensorMapEncodeTiled",
            c_void_p(encoded.data_ptr()),
            _UNSIGNED_OF_BYTES[argument["element_bytes"]],
            rank,
            c_void_p(evaluate(argument["address"], facts)),
            (c_uint64 * rank)(*(evaluate(extent, facts) for extent in argument["extents"])),
            (c_uint64 * rank)(*(evaluate(stride, facts) for stride in argument["strides"])),
            (c_uint * rank)(*argument["box"]),
            (c_uint * rank)(*[1] * rank),
            *map(c_int, (0, _SWIZZLE_128B, 0, 0)),
        )
        return encoded

    def run(
        self, ptx: str, plan: dict[str, Any], tensors: dict[str, torch.Tensor], sms: int
    ) -> None:
        """On the default stream, which is also the one on which the scratch memory is freed."""
        facts = facts_of(tensors) | {"$sms": sms}
        interface, variant = plan["interface"], plan["variant"]
        assert all(evaluate(check["holds"], facts) for check in interface["checks"])
        traits = {trait["name"]: evaluate(trait["value"], facts) for trait in interface["traits"]}
        assert traits == variant["traits"]
        scratch = {
            name: torch.zeros(evaluate(variant["plan"][size], facts), dtype=torch.uint8)
            for name, size in (("$workspace", "workspace_bytes"), ("$counters", "counter_bytes"))
        }
        facts |= {name: memory.data_ptr() for name, memory in scratch.items()}

        module, entry = c_void_p(), c_void_p()
        self._call("cuModuleLoadDataEx", byref(module), c_char_p(ptx.encode()), 0, None, None)
        for launch in variant["plan"]["launches"]:
            if (blocks := evaluate(launch["blocks"], facts)) == 0:
                continue
            shared_bytes, cluster_size = launch["shared_bytes"], launch["cluster_size"]
            self._call("cuModuleGetFunction", byref(entry), module, launch["entry"].encode())
            self._call("cuFuncSetAttribute", entry, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
            cluster = ctypes.pointer(_Attribute(_CLUSTER_DIMENSION, 0, (cluster_size, 1, 1)))
            sizes = (blocks, 1, 1), (launch["threads"], 1, 1), shared_bytes
            config = _LaunchConfig(*sizes, None, cluster, int(cluster_size > 1))
            values = [self._parameter(argument, facts) for argument in launch["arguments"]]
            pointers = (c_void_p * len(values))(*(value.data_ptr() for value in values))
            self._call("cuLaunchKernelEx", byref(config), entry, pointers, None)
