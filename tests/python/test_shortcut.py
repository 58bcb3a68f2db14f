"""Most calls of treadle.attention go round its Python body, and must behave as if they did not."""

import inspect
import pickle
import sys
from functools import partial

import pytest
import torch

import treadle
from oracle import randn

# Before Python 3.12, only a call that comes through C can take the shortcut.
attention = partial(treadle.attention)


def runs_the_body(call):
    codes = []
    sys.setprofile(lambda frame, event, arg: codes.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return treadle.attention.__code__ in codes


def test_both_ways_give_the_same_result(device):
    q, k, v = randn(3, 1, 9, 2, 64)
    usual = partial(attention, q, v=v, k=k, causal=True, window=4)
    with_dtype = partial(usual, out_dtype=q.dtype)
    built_name = partial(attention, q, k, v, **{"".join(["cau", "sal"]): True}, window=4)
    assert [runs_the_body(call) for call in (usual, with_dtype, built_name)] == [False, True, True]
    assert usual().equal(with_dtype())
    assert usual().equal(built_name())


def test_a_call_that_does_not_fit_gets_pythons_own_error():
    q = randn(1, 4, 2, 64)
    for positional, keywords, message in [
        ((q, q), {}, "missing 1 required positional argument: 'v'"),
        ((q, q, q, True), {}, "takes 3 positional arguments"),
        ((q, q, q), {"k": q}, "multiple values for argument 'k'"),
        ((q, q, q), {"casual": True}, "unexpected keyword argument 'casual'"),
    ]:
        with pytest.raises(TypeError, match=message):
            attention(*positional, **keywords)


def test_errors_keep_their_class():
    class Broken:
        def __dlpack_device__(self):
            raise KeyboardInterrupt

        __dlpack__ = __dlpack_device__

    q = randn(1, 4, 2, 64)
    with pytest.raises(treadle.ArgumentError, match="'window' must be at least 1"):
        attention(q, q, q, window=0)
    with pytest.raises(KeyboardInterrupt):
        attention(Broken(), q, q)


def test_a_call_keeps_no_reference():
    q, out = randn(2, 1, 4, 2, 64)
    before = sys.getrefcount(q), sys.getrefcount(out)
    for _ in range(3):
        attention(q, q, q, out=out)
    assert (sys.getrefcount(q), sys.getrefcount(out)) == before


def test_it_is_still_a_python_function():
    assert inspect.signature(treadle.attention).parameters["causal"].default is False
    assert pickle.loads(pickle.dumps(treadle.attention)) is treadle.attention


def operators_in(graph):
    return {getattr(node.target, "namespace", "") for node in graph.nodes}


def test_torch_compile_traces_the_function_itself(device):
    graphs = []

    def backend(module, inputs):
        graphs.append(module.graph)
        return module

    torch.compiler.reset()
    q = randn(1, 4, 2, 64)
    compiled = torch.compile(treadle.attention, fullgraph=True, backend=backend)
    assert compiled(q, q, q, causal=True).equal(attention(q, q, q, causal=True))
    assert "treadle" in operators_in(graphs[0])


def test_torch_export_records_the_call(device):
    class Layer(torch.nn.Module):
        def forward(self, q):
            return attention(q, q, q, causal=True)

    program = torch.export.export(Layer(), (randn(1, 4, 2, 64),), strict=False)
    assert "treadle" in operators_in(program.graph)
    q = randn(1, 4, 2, 64)
    assert program.module()(q).equal(Layer()(q))
