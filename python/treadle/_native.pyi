from collections.abc import Callable, Sequence
from typing import Any

class Source:
    def __init__(
        self,
        text: bytes,
        name: str,
        constants: dict[str, str],
        file: bytes,
        schedule: str,
        gradients: list[str],
        /,
    ) -> None: ...
    text: str
    name: str
    constants: dict[str, str]
    file: str

class Parameter:
    name: str
    is_tensor: bool
    #: The first that it accepts.
    dtype: str
    optional: bool
    written: bool
    result: bool
    is_cast_by_autocast: bool

class Workload:
    def __init__(
        self,
        device: int | None,
        target: str | None,
        sms: int,
        backend: str | None,
        traits: dict[str, list[int]],
        largest_shapes: dict[str, list[int]],
        /,
    ) -> None: ...

class Kernel:
    name: str
    def check_support(self, workload: Workload, /) -> None: ...
    def prepare_all(self, workload: Workload, /) -> None: ...
    def workspace_bound(self, workload: Workload, /) -> int: ...
    def parameters(self) -> list[Parameter]: ...
    def describe_result(
        self, result: str, views: dict[str, Any], /
    ) -> tuple[tuple[int, ...], str]: ...
    def call(
        self,
        positional: tuple[Any, ...],
        named: dict[str, Any],
        keywords: tuple[Any, ...],
        /,
    ) -> Any: ...

class View:
    writable: bool

class Probes:
    def add(self, roots: tuple[Any, ...], steps: list[Any], payload: object, /) -> None: ...
    def find(self, roots: tuple[Any, ...], /) -> tuple[Any, bytes, list[Any]] | None: ...

# python/native/Recording.h describes these.
class Term:
    def __init__(self, slot: int, field: str, axis: int, offset: float, /) -> None: ...

class Array:
    def __init__(self, slot: int, axes: list[tuple[int, int, Term]] | None, /) -> None: ...

class Recording:
    def guard(self, left: Term, right: Term, outcomes: str, /) -> None: ...
    def call(
        self,
        function: Callable[..., Any],
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
        result: Any,
        is_array: bool,
        /,
    ) -> int: ...
    def launch(
        self, kernel: Kernel, values: tuple[Any, ...], options: tuple[Any, ...], /
    ) -> list[int]: ...
    def finish(self, result: Any, /) -> None: ...

class Replay:
    def __init__(self, record: Callable[..., bool], /) -> None: ...
    def run(self, positional: tuple[Any, ...], named: dict[str, Any], /) -> Any: ...

def forget_recordings() -> None: ...

class Timing:
    schedule: str
    microseconds: float
    failure: str

class Tuning:
    best: Timing
    candidates: list[Timing]
    record: str

class Jit: ...

class Session:
    def jit(self) -> Jit: ...
    def describe_attention(self, named: dict[str, Any], /) -> tuple[Source, dict[str, Any]]: ...
    def compile(self, source: Source, /) -> Kernel: ...
    def attention(self, positional: tuple[Any, ...], named: dict[str, Any], /) -> Any: ...
    def tune(
        self,
        source: Source,
        batch: int,
        q_len: int,
        kv_len: int,
        page_size: int,
        values: dict[str, str],
        device: int,
        progress: Callable[[int, int, Timing], object],
        /,
    ) -> Tuning: ...
    def allow_compiling(self, allowed: bool, /) -> None: ...
    def stats(self) -> tuple[int, int, int]: ...

class LinearScaling: ...
class DynamicScaling: ...
class Llama3Scaling: ...
class YarnScaling: ...
class LongRopeScaling: ...

# Spec text, which compiler/ops/Variants.h describes.
CAUSAL: str
BEHIND: str
AHEAD: str
SOFTCAP: str
ALIBI: str
CAUSAL_ALIBI: str
SINKS: str
EIGHT_BITS: str

class RopeSpec: ...
class HeadsSpec: ...

def rope_spec(
    dtype: str,
    dense: bool,
    q_heads: int,
    k_heads: int,
    dim: int,
    rotary_dim: int,
    interleaved: bool,
    theta: float,
    scaling: object,
    cos_sin: str | None,
    sections: Sequence[int],
    in_place: bool,
    interleaved_sections: bool,
    first_still_pair: int | None,
    query_scaling: tuple[float, int] | None,
) -> RopeSpec: ...
def rope_source(spec: RopeSpec, /) -> Source: ...

# python/native/Specs.cpp has the fields of these.
def heads_spec(*fields: Any) -> HeadsSpec: ...
def attention_source(*fields: Any) -> Source: ...
def cache_write_source(*fields: Any) -> Source: ...
def rope_and_cache_write_source(rope: RopeSpec, *fields: Any) -> Source: ...
def merge_source(dtype: str, dense: bool, heads: int, dim: int, parts: int, /) -> Source: ...
def check_options(backend: str | None, target: str | None, /) -> None: ...
def load_bundle(path: str, /) -> list[Kernel]: ...
def rehearse(
    function: Callable[[], object], compiles: bool, /
) -> tuple[int, str | bytes | None]: ...
def visible_chunks(
    source: Source, batch: int, queries: int, keys: int, chunks: int, arguments: dict[str, Any], /
) -> list[bool]: ...
def rehearsing() -> bool: ...
def view_of_capsule(name: str, capsule: object, /) -> View: ...
def view_of_host_memory(
    name: str,
    address: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    writable: bool,
    /,
) -> View: ...
def version() -> str: ...
def run_command_line(words: list[bytes], /) -> int: ...
