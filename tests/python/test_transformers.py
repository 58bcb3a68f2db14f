from unittest.mock import Mock

import pytest
import torch
import transformers

import treadle
import treadle.transformers
from oracle import ints

SIZES = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
}


def small_model(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def logits(model, implementation, tokens, padding, static):
    """Of the real tokens, through a prefill of 20 and then one token at a time."""
    model.set_attn_implementation(implementation)
    cache = transformers.StaticCache(model.config, 32) if static else None
    positions = (padding.cumsum(1) - 1).clamp_min(0)
    steps = []
    for start, end in [(0, 20), *((n, n + 1) for n in range(20, tokens.shape[1]))]:
        output = model(
            tokens[:, start:end],
            attention_mask=padding[:, :end],
            position_ids=positions[:, start:end],
            past_key_values=cache,
            use_cache=True,
        )
        cache = output.past_key_values
        steps.append(output.logits)
    return torch.cat(steps, 1)[padding.bool()].double()


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_left_padded_batch_through_prefill_and_decoding(device, family, static):
    model = small_model(family)
    tokens = torch.randint(1, 100, (3, 24))
    padding = (torch.arange(24) >= ints([0, 5, 17])[:, None]).long()
    ours, stock = (logits(model, name, tokens, padding, static) for name in ("treadle", "eager"))
    exact = logits(model.float(), "eager", tokens, padding, static)
    assert (ours - exact).norm() <= 1.25 * (stock - exact).norm()
    assert (ours - exact).abs().max() <= 2 * (stock - exact).abs().max()


@pytest.mark.parametrize("kind", ["packed", "boolean", "additive"])
@torch.no_grad()
def test_packed_sequences_and_masks_of_four_axes(kind):
    model, tokens = small_model("llama"), torch.randint(1, 100, (1, 10))
    model.set_attn_implementation("treadle")
    index = torch.arange(10)
    visible = ((index[:, None] >= index) & (index[:, None] // 5 == index // 5))[None, None]
    mask = {"packed": None, "boolean": visible, "additive": visible.float().log()}[kind]
    together = model(tokens, mask, position_ids=index[None] % 5, use_cache=False).logits
    apart = model(tokens.view(2, 5)).logits
    torch.testing.assert_close(together.view_as(apart), apart, atol=0.03, rtol=0)


def test_generating_with_a_static_cache():
    model, tokens = small_model("mistral"), torch.randint(1, 100, (2, 12))
    model.set_attn_implementation("treadle")
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(tokens)}
    static = model.generate(tokens, cache_implementation="static", **options)
    assert static.equal(model.generate(tokens, **options))


def test_what_cannot_be_honoured_is_refused():
    model, tokens = small_model("llama"), torch.randint(1, 100, (1, 4))
    model.set_attn_implementation("treadle")
    with pytest.raises(treadle.ArgumentError, match="needs a gradient"):
        model(tokens)
    with pytest.raises(treadle.UnsupportedError, match="output_attentions"):
        model(tokens, output_attentions=True)
    with pytest.raises(treadle.ArgumentError, match=r"dtype=torch\.bfloat16"):
        model.float()(tokens)


def load(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16, **options)


def pretrained():
    for name in "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2":
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
            return name, load(name), tokenizer
        except OSError:
            continue
    pytest.skip("no pretrained model could be downloaded")


def test_a_pretrained_model_generates_the_same_greedy_tokens(monkeypatch):
    name, stock, tokenizer = pretrained()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = ["The capital of France is", "Here is a list of the planets, in order from the Sun:"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    attend = Mock(wraps=treadle.transformers.attend)
    monkeypatch.setattr(treadle.transformers, "attend", attend)
    ours = load(name, attn_implementation="treadle")
    assert ours.generate(**batch, **options).equal(stock.generate(**batch, **options))
    assert attend.call_count == 12 * ours.config.num_hidden_layers
