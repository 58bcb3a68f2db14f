"""Models that vLLM serves with Treadle. `serve` forbids compiling once the engine has started."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.mistral import modeling_mistral
from transformers.models.mistral.modeling_mistral import eager_attention_forward

import treadle
from benchmarks import engine as benchmark
from models import SIZES, as_cached, assert_follows, generate, prompts, saved
from treadle.vllm._serving import Call, Need

HERE = Path(__file__).parent


def assert_serves(engine, model, tolerance=0.03):
    """Through chunks, batches that mix prompts and decodes, and a hit in the prefix cache."""
    first = prompts(70, 5, 33, 1)
    assert_follows(generate(engine, first), model, tolerance)
    again = generate(engine, [first[0] + prompts(9)[0]])
    assert again[0].num_cached_tokens == 64
    assert_follows(again, model, tolerance)


def mistral(folder):
    return saved(folder, transformers.MistralConfig(**SIZES, sliding_window=None))


def test_a_windowed_model(serve, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    model = saved(tmp_path, transformers.MistralConfig(**SIZES, head_dim=48, sliding_window=20))
    assert_serves(serve(tmp_path), model)
    assert "compiled 4 kernels and read 0 from its cache" in caplog.text


def test_smollm2_gives_the_tokens_of_transformers():
    """In a process of its own, since the simulator would take too long."""
    environment = os.environ | (
        {} if torch.cuda.is_available() else {"TREADLE_BACKEND": "reference"}
    )
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", str(HERE / "smollm2.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_fp8_cache(serve, tmp_path):
    def attend(module, q, k, v, *args, **kwargs):
        k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
        return eager_attention_forward(module, q, k, v, *args, **kwargs)

    model = mistral(tmp_path)
    with mock.patch.object(modeling_mistral, "eager_attention_forward", attend):
        assert_serves(serve(tmp_path, kv_cache_dtype="fp8"), model, tolerance=0.2)


def test_a_cache_with_steps_and_leave_to_multiply_in_8_bits(serve, tmp_path, monkeypatch):
    """Prompts this short stay exact, but their page tables are cut all the same."""

    def attend(module, q, k, v, *args, **kwargs):
        return eager_attention_forward(module, *as_cached("int8", q, k, v), *args, **kwargs)

    def record(call, q, **arguments):
        if arguments["max_q_len"] > 1:
            spare = 16 * arguments["page_table"].shape[1] - arguments["kv_lens"].max()
            prompt_calls.add(('precision "8bit"' in call.spec, bool(spare < 16)))
        return launch(call, q, **arguments)

    model, launch, prompt_calls = mistral(tmp_path), Call.__call__, set()
    options = {"additional_config": {"treadle": {"layers": [1], "precision": "8bit"}}}
    engine = serve(tmp_path, kv_cache_dtype="int8_per_token_head", **options)
    monkeypatch.setattr(Call, "__call__", record)
    with mock.patch.object(modeling_mistral, "eager_attention_forward", attend):
        assert_follows(generate(engine, prompts(50, 5), tokens=3), model, tolerance=0.1)
    assert prompt_calls == {(False, False), (True, True)}


def test_the_workspace_of_8_bit_layers_has_a_bound():
    spec = """attention a(q: ragged bf16[8, 128], k: paged bf16[1, 128], v: paged bf16[1, 128])
        -> bf16 { precision "8bit" }"""
    assert 0 < Need(spec, 16).workspace_bound(device=None, target="sm_90a", sms=132) < 1 << 28


@pytest.mark.parametrize("is_mla", [False, True])
def test_clauses_of_the_users_own(serve, tmp_path, monkeypatch, is_mla):
    """MLA's prompts are cut into pieces, in a layer with clauses and in one without."""
    monkeypatch.setattr("treadle.vllm._mla_metadata._MOST_EXPANDED_KEYS", 28)
    clauses = {
        "layers": [1],
        "keep": "k.pos < 3 or q.pos - k.pos < 10 or k.pos > q.pos  # which stay hidden",
        "score": "score - (head + layer) * log(1 + q.pos - k.pos) / 4",
    }

    def attend(module, q, k, v, mask, **kwargs):
        if module.layer_idx == 1:
            i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
            bias = -(torch.arange(4)[:, None, None] + 1) * (1 + i - j).clamp(min=1).log() / 4
            mask = mask + bias.masked_fill((j >= 3) & (i - j >= 10), -torch.inf)
        return eager_attention_forward(module, q, k, v, mask, **kwargs)

    make, module = (deepseek, modeling_deepseek_v3) if is_mla else (mistral, modeling_mistral)
    model = make(tmp_path)
    with mock.patch.object(module, "eager_attention_forward", attend):
        assert_serves(serve(tmp_path, additional_config={"treadle": clauses}), model)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "float32"}, "dtype not supported"),
        ({"additional_config": {"treadle": {"keep": "k.poss < 3"}}}, "k.poss < 3"),
        ({"additional_config": {"treadle": {"mask": "true"}}}, "the keys layers, keep, score"),
        ({"additional_config": {"treadle": {"layers": [2]}}}, "numbers from 0 to 1, but is"),
        ({"additional_config": {"treadle": {"precision": "fp8"}}}, "must be 'exact' or '8bit'"),
    ],
)
def test_what_cannot_be_served_is_declined_at_the_start(serve, tmp_path, options, reason):
    mistral(tmp_path)
    with pytest.raises((ValueError, treadle.Error), match=reason):
        serve(tmp_path, **options)


def test_soft_caps_and_two_kinds_of_layer(serve, tmp_path):
    caps = {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    config = transformers.Gemma2Config(**SIZES, **caps, head_dim=64, sliding_window=20)
    model = saved(tmp_path, config)
    assert_serves(serve(tmp_path, dtype="bfloat16"), model, tolerance=0.15)


def test_alibi(serve, tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 192, "n_layer": 2, "n_head": 6}
    model = saved(tmp_path, transformers.BloomConfig(**sizes, initializer_range=0.1))
    assert_serves(serve(tmp_path), model)


def deepseek(folder, **sizes):
    config = transformers.DeepseekV3Config(
        **SIZES | {"num_key_value_heads": 4, "initializer_range": 0.1},
        q_lora_rank=64,
        first_k_dense_replace=2,
        **sizes,
    )
    return saved(folder, config)


def test_mla(serve, tmp_path):
    model = deepseek(tmp_path)
    assert_serves(serve(tmp_path), model)


def test_mla_with_batch_invariance(serve, tmp_path, monkeypatch):
    # Only Treadle sees the switch: vLLM's own invariant operations need a GPU.
    for module in "_mla", "_mla_metadata":
        monkeypatch.setattr(f"treadle.vllm.{module}.envs", mock.Mock(VLLM_BATCH_INVARIANT=1))
    model, calls, attend = deepseek(tmp_path), [], Call.__call__
    engine = serve(tmp_path)

    def record(call, q, **arguments):
        calls.append((call, q, arguments))
        return attend(call, q, **arguments)

    monkeypatch.setattr(Call, "__call__", record)
    assert_follows(generate(engine, prompts(44), tokens=1), model)
    call, q, arguments = calls[-1]
    assert q.shape[0] == 20 and arguments["batch_invariant"]
    last = {"q_rest": arguments["q_rest"][-1:], "q_starts": arguments["q_starts"].clamp(max=1)}
    alone = attend(call, q[-1:], **arguments | last | {"max_q_len": 1})
    assert torch.equal(alone, attend(call, q, **arguments)[-1:])


def test_mla_with_an_fp8_cache(serve, tmp_path):
    model = deepseek(tmp_path)
    assert_serves(serve(tmp_path, kv_cache_dtype="fp8"), model, tolerance=0.3)


def test_mla_on_tokens_of_656_bytes(serve, tmp_path):
    model = deepseek(tmp_path)
    engine = serve(tmp_path, kv_cache_dtype="fp8_ds_mla", dtype="bfloat16")
    assert_follows(generate(engine, prompts(40, 5), tokens=3), model, tolerance=0.3)


class Indexer(torch.nn.Module):
    """vLLM's own needs a GPU. This one chooses the latest 5 keys, and every seventh before them."""

    distances = torch.tensor([*range(5), *range(7, 70, 7)])

    def __init__(self, vllm_config, config, *arguments, **options):
        super().__init__()
        self.topk_tokens = config.index_topk
        self.topk_indices_buffer = next(x for x in arguments if torch.is_tensor(x))

    def forward(self, hidden_states, q, positions, rope):
        chosen = positions[:, None] - self.distances.to(positions.device)
        self.topk_indices_buffer[: len(positions)] = chosen.clamp(min=-1)


def test_sparse_mla(serve, tmp_path, monkeypatch):
    """The second layer has no indexer, and takes the choice of the first."""

    def attend(module, q, k, v, mask, **kwargs):
        behind = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        mask = mask.masked_fill(~torch.isin(behind, Indexer.distances), -torch.inf)
        return eager_attention_forward(module, q, k, v, mask, **kwargs)

    monkeypatch.setattr("vllm.model_executor.models.deepseek_v2.Indexer", Indexer)
    model = deepseek(tmp_path, index_topk=len(Indexer.distances), index_topk_pattern="FS")
    engine = serve(tmp_path, kv_cache_dtype="fp8_ds_mla", dtype="bfloat16", block_size=64)
    results = generate(engine, prompts(66, 5), tokens=3)
    with mock.patch.object(modeling_deepseek_v3, "eager_attention_forward", attend):
        assert_follows(results, model, tolerance=0.3)
    with pytest.raises(AssertionError):  # The tolerance tells the chosen keys from all.
        assert_follows(results, model, tolerance=0.3)


def test_an_encoder(serve, tmp_path):
    sizes = {name: x for name, x in SIZES.items() if name != "num_key_value_heads"}
    model = saved(tmp_path, transformers.BertConfig(**sizes), transformers.AutoModel)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(256)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    engine = serve(
        tmp_path, runner="pooling", max_num_batched_tokens=256, skip_tokenizer_init=False
    )
    requests = prompts(70, 5, 33)
    results = engine.embed([{"prompt_token_ids": x} for x in requests], use_tqdm=False)
    for request, result in zip(requests, results, strict=True):
        expected = model(torch.tensor([request])).last_hidden_state[0, 0]
        found = torch.tensor(result.outputs.embedding)
        torch.testing.assert_close(found, expected / expected.norm(), atol=2e-3, rtol=0)


def test_a_dry_run_of_the_benchmark(serve, tmp_path):
    kind, sizes = benchmark.MODELS["deepseek-v3"]
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.05}
    model = benchmark.save(kind, sizes | SIZES | heads, tmp_path)
    served = benchmark.Served(serve(tmp_path))
    answers = served.answer(20, 2)
    of_prompts, of_generated = benchmark.errors(answers, model)
    assert (len(of_prompts), len(of_generated)) == (2 + 19 + 1 + 1, 7 * 2)
    assert max(map(abs, of_prompts + of_generated)) < 0.03
    assert benchmark.differences(answers, answers) == ([0] * 23, [0] * 14)
    assert served.throughput(benchmark.Load(2, 20, 2)) > 0
