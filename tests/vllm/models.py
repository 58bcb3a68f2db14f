"""Small models with random weights, and the comparison with transformers."""

import torch
import transformers
import vllm

from benchmarks.sets.caches import FORMATS

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    # Large weights make attention peaked, so that one wrong key shows.
    "initializer_range": 0.15,
}


def saved(folder, config, kind=transformers.AutoModelForCausalLM):
    """Gives transformers' model in f32, with the weights that vLLM loads in f16."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").half().eval()
    model.save_pretrained(folder)
    return model.float()


def as_cached(name, q, k, v):
    """What attention gets from a cache of int8, fp8 or int4 with a step for each token and head."""
    if name == "int4":
        dim = q.shape[-1]
        signs = [[(-1) ** (i & j).bit_count() for j in range(dim)] for i in range(dim)]
        q, k = (x @ (x.new_tensor(signs) / dim**0.5) for x in (q, k))
    rounded = [FORMATS[name.replace("fp8", "e4m3")].rounded(x) for x in (k, v)]
    return q, *rounded


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 200, (n,), generator=generator).tolist() for n in lengths]


def generate(engine, prompts, tokens=6):
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    requests = [x if isinstance(x, dict) else {"prompt_token_ids": x} for x in prompts]
    return engine.generate(requests, settings, use_tqdm=False)


def log_probabilities(result):
    answer = result.outputs[0]
    pairs = zip(answer.token_ids, answer.logprobs, strict=True)
    return torch.tensor([found[token].logprob for token, found in pairs], dtype=torch.float32)


def assert_follows(results, model, tolerance=0.03, **inputs):
    """Each token is the one that transformers picks there, unless another is as likely to within
    the tolerance, and has transformers' log-probability."""
    for result in results:
        prompt, answer = result.prompt_token_ids, list(result.outputs[0].token_ids)
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + answer[:-1]]), **inputs).logits[0]
        expected = logits[len(prompt) - 1 :].float().log_softmax(-1)
        of_answer = expected[range(len(answer)), answer]
        torch.testing.assert_close(of_answer, expected.amax(-1), atol=tolerance, rtol=0)
        torch.testing.assert_close(log_probabilities(result), of_answer, atol=tolerance, rtol=0)
