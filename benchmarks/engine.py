"""vLLM with Treadle against vLLM with its default back end: `python -m benchmarks.engine`.

Each model has a few layers of a real one's shape, and random weights. Each engine runs in a process
of its own, with an empty cache of Treadle's. They start together, and are timed in turn.
"""

import argparse
import contextlib
import faulthandler
import logging.handlers
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

_COMMON = {"vocab_size": 8192, "num_hidden_layers": 4, "max_position_embeddings": 32768}
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
#: By name, transformers' kind of model and its sizes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3-8b": ("llama", _LLAMA),
    "windowed": ("mistral", _LLAMA | {"sliding_window": 1024}),
    # One of the 8 GPUs that DeepSeek-V3 is served on has 16 of its heads.
    "deepseek-v3": (
        "deepseek_v3",
        {
            "hidden_size": 7168,
            "intermediate_size": 2304,
            "first_k_dense_replace": 4,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
        },
    ),
}

_OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 16400,
    "max_num_seqs": 256,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    # The engines share the GPU. vLLM only checks that this part of it is free.
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 5 << 30,
}
_CHUNKED = {"max_num_batched_tokens": 2048, "max_num_seqs": 32, "kv_cache_memory_bytes": 1 << 30}
#: By name, changes to those options.
SETUPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "chunked": _CHUNKED,
    "compiled": _CHUNKED | {"compilation_config": {}},
    "full-graphs": _CHUNKED | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}},
    "fp8": _CHUNKED | {"kv_cache_dtype": "fp8"},
    "int8-steps": _CHUNKED | {"kv_cache_dtype": "int8_per_token_head"},
    "fp8-steps": _CHUNKED | {"kv_cache_dtype": "fp8_per_token_head"},
    "int4-steps": _CHUNKED | {"kv_cache_dtype": "int4_per_token_head"},
    "fp8-latent": _CHUNKED | {"kv_cache_dtype": "fp8_ds_mla"},
    "8bit": {"additional_config": {"treadle": {"precision": "8bit"}}},
    "ngram": _CHUNKED
    | {
        "disable_log_stats": False,
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 3,
        },
    },
}
BACKENDS = {"treadle": "CUSTOM", "default": None}


class Load(NamedTuple):
    requests: int
    prompt: int
    generated: int


LOADS = {"short chats": Load(256, 256, 128), "long prompts": Load(16, 16384, 16)}


class Answer(NamedTuple):
    prompt: list[int]
    generated: list[int]
    #: Of the prompt's tokens after its first, or empty.
    of_prompt: list[float]
    of_generated: list[float]


def save(kind: str, sizes: dict[str, Any], folder: str) -> Any:
    """Gives transformers' model in f32."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.float().eval()


class Served:
    """An engine, and what is asked of it. All engines get the same prompts in the same order."""

    def __init__(self, engine: Any = None) -> None:
        self._engine, self._compiles = engine, 0
        self._generator = torch.Generator().manual_seed(0)

    def import_vllm(self) -> None:
        import vllm.entrypoints.llm
        import vllm.v1.worker.gpu_worker  # noqa: F401

    def start(self, folder: str, options: dict[str, Any]) -> str:
        import vllm

        import treadle

        if options["compilation_config"].get("mode") == 0:  # vLLM would still compile its sampler.
            torch.compiler.set_stance("force_eager")
        log, begin = logging.handlers.BufferingHandler(100), time.perf_counter()
        logging.getLogger("vllm.treadle").addHandler(log)
        self._engine = vllm.LLM(folder, **options)
        self._compiles = treadle.stats().compiles
        config = self._engine.llm_engine.vllm_config.compilation_config
        layers = config.static_forward_context.values()
        names = {type(layer.impl).__name__ for layer in layers if hasattr(layer, "impl")}
        return "; ".join(
            [
                f"{', '.join(names)} with {config.cudagraph_mode.name} graphs started in "
                f"{time.perf_counter() - begin:.0f} s and {self._compiles} compiles",
                *(record.getMessage() for record in log.buffer),
            ]
        )

    def counts(self) -> str:
        import treadle

        text = f"{treadle.stats().compiles - self._compiles} compiles while serving"
        if self._engine.llm_engine.vllm_config.speculative_config:
            values = {x.name: getattr(x, "value", 0) for x in self._engine.get_metrics()}
            made, kept = (values[f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted"))
            text += f"; {kept} of {made} drafts accepted"
        return text

    def _prompts(self, lengths: Iterable[int]) -> list[list[int]]:
        """A long one holds every token, so that an n-gram drafter always finds a draft."""
        words = self._engine.llm_engine.model_config.get_vocab_size()
        orders = ((n, torch.randperm(words, generator=self._generator)) for n in lengths)
        return [order[torch.arange(n) % words].tolist() for n, order in orders]

    def _generate(self, prompts: list[list[int]], generated: int, **options: Any) -> Any:
        import vllm

        settings = vllm.SamplingParams(
            temperature=0, max_tokens=generated, ignore_eos=True, detokenize=False, **options
        )
        requests = [{"prompt_token_ids": x} for x in prompts]
        return self._engine.generate(requests, settings, use_tqdm=False)

    def answer(self, longest: int = 10240, generated: int = 24) -> list[Answer]:
        """Mixed prompts, and then two that go on from the prefix cache."""

        def of(tokens: Sequence[int], found: Any) -> list[float]:
            return [x[token].logprob for token, x in zip(tokens, found, strict=True)]

        prompts = self._prompts([3, longest, longest // 10, longest // 31 + 2, longest // 600 + 1])
        results = self._generate(prompts, generated, logprobs=0, prompt_logprobs=0)
        ends = self._prompts([5, longest // 100 + 1])
        results += self._generate([prompts[1] + end for end in ends], generated, logprobs=0)
        answers = []
        for result in results:
            prompt, output = result.prompt_token_ids, result.outputs[0]
            of_prompt = of(prompt[1:], result.prompt_logprobs[1:]) if result.prompt_logprobs else []
            tokens = list(output.token_ids)
            answers.append(Answer(prompt, tokens, of_prompt, of(tokens, output.logprobs)))
        return answers

    def throughput(self, load: Load) -> float:
        prompts = self._prompts([load.prompt] * load.requests)
        begin = time.perf_counter()
        self._generate(prompts, load.generated)
        return load.requests * (load.prompt + load.generated) / (time.perf_counter() - begin)

    def profile(self, load: Load) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.throughput(load)
        kernels = sorted(profiler.key_averages(), key=lambda x: -x.device_time_total)
        lines = [f"{sum(x.device_time_total for x in kernels) / 1000:.1f} ms on the GPU"]
        for x in kernels[:16]:
            lines.append(f"{x.device_time_total / 1000:10.2f} ms {x.count:6} x {x.key[:110]}")
        return "\n".join(lines)


def _spread(differences: Iterable[float]) -> str:
    sizes = torch.tensor(list(differences), device="cpu").abs()
    return f"{sizes.mean():.4f} on average and {sizes.max():.4f} at most, over {len(sizes)}"


@torch.no_grad()
def errors(answers: list[Answer], model: Any) -> tuple[list[float], list[float]]:
    """Of the prompts' and the generated tokens' log-probabilities, against the model's."""
    of_prompts, of_generated = [], []
    for answer in answers:
        tokens = torch.tensor([answer.prompt + answer.generated], device=model.device)
        cache, expected = None, []
        # In chunks, so that the scores of a long prompt fit.
        chunks = zip(tokens[:, :-1].split(2048, 1), tokens[0, 1:].split(2048), strict=True)
        for chunk, following in chunks:
            output = model(chunk, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            expected += (
                output.logits[0].log_softmax(-1).gather(1, following[:, None])[:, 0].tolist()
            )
        of_prompts += [x - y for x, y in zip(answer.of_prompt, expected, strict=False)]
        pairs = zip(answer.of_generated, expected[len(answer.prompt) - 1 :], strict=True)
        of_generated += [x - y for x, y in pairs]
    return of_prompts, of_generated


def differences(ours: list[Answer], default: list[Answer]) -> tuple[list[float], list[float]]:
    of_prompts, of_generated = [], []
    for one, other in zip(ours, default, strict=True):
        of_prompts += [x - y for x, y in zip(one.of_prompt, other.of_prompt, strict=True)]
        for n, token in enumerate(one.generated):
            of_generated.append(one.of_generated[n] - other.of_generated[n])
            if token != other.generated[n]:  # Random weights give near ties. What follows differs.
                break
    return of_prompts, of_generated


def _work(connection: Any, cache: str, log: str | None) -> None:
    os.environ["TREADLE_CACHE_DIR"] = cache
    if log:
        with open(log, "w") as file:
            for stream in sys.stdout, sys.stderr:
                os.dup2(file.fileno(), stream.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # It shows where a hang was.
    served = Served()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((True, method(served, *arguments)))
        except Exception:
            traceback.print_exc()
            connection.send((False, traceback.format_exc(-4)))


class Remote:
    """A `Served` in a process of its own. Once it has failed, its results are None."""

    def __init__(self, name: str, folder: str, logs: str | None, patience: float) -> None:
        self.name, self.has_failed, self._patience, self._deadline = name, False, patience, 0.0
        context, file = multiprocessing.get_context("spawn"), name.replace(" ", ".")
        self._connection, theirs = context.Pipe()
        arguments = theirs, f"{folder}/{file}", logs and f"{logs}/{file}.log"
        self._process = context.Process(target=_work, args=arguments)
        self._process.start()
        theirs.close()

    def send(self, method: Callable[..., Any], *arguments: Any) -> None:
        self._deadline = time.monotonic() + self._patience
        with contextlib.suppress(ConnectionError):  # `receive` reports it.
            self._connection.send((method, arguments))

    def receive(self) -> Any:
        if self.has_failed:
            return None
        try:
            is_ready = self._connection.poll(max(self._deadline - time.monotonic(), 0))
            is_done, result = self._connection.recv() if is_ready else (False, "it took too long")
        except (EOFError, ConnectionError):
            is_done, result = False, "its process ended"
        if is_done:
            return result
        self.has_failed = True
        self.say(f"FAILED: {result}")
        self._process.terminate()
        self._process.join(2)
        self.stop()
        return None

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def say(self, text: str | None) -> None:
        if text:
            print(f"{self.name}: {text}", flush=True)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _on_all(engines: Sequence[Remote], method: Callable[..., Any], *arguments: Any) -> list[Any]:
    for engine in engines:
        engine.send(method, *arguments)
    return [engine.receive() for engine in engines]


def _time(engines: list[Remote], name: str, load: Load, rounds: int) -> None:
    speeds: dict[Remote, list[float]] = {engine: [] for engine in engines}
    for n in range(rounds):
        for engine in engines[:: -1 if n % 2 else 1]:  # Whichever is later finds the GPU hotter.
            speeds[engine].append(engine.call(Served.throughput, load))
    found = [(engine, x) for engine, x in speeds.items() if not engine.has_failed]
    for engine, each in found:
        engine.say(f"{name}: {', '.join(f'{x:,.0f}' for x in each)} tokens/s")
    if len(found) == 2:
        best, middle = (f(found[0][1]) / f(found[1][1]) for f in (max, statistics.median))
        engines[0].say(f"{name}: {best:.3f} of the default by the best, {middle:.3f} by the median")


def _report(engines: list[Remote], answers: dict[Remote, list[Answer]], model: Any) -> None:
    found = [(engine, answers[engine]) for engine in engines if answers[engine]]
    rows = [(engine, "transformers' in f32", errors(x, model)) for engine, x in found]
    if len(found) == 2:
        rows.append((engines[0], "the default's", differences(found[0][1], found[1][1])))
    for engine, other, (of_prompts, of_generated) in rows:
        engine.say(
            f"log-probabilities differ from {other} by {_spread(of_prompts)} tokens of prompts; "
            f"by {_spread(of_generated)} generated"
        )


def _run_of(text: str) -> tuple[str, str]:
    model, _, setup = text.partition(":")
    if model not in MODELS or (setup and setup not in SETUPS):
        raise argparse.ArgumentTypeError(f"there is no run '{text}'")
    return model, setup or "plain"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs",
        nargs="*",
        type=_run_of,
        default=[("llama3-8b", "plain"), ("deepseek-v3", "plain")],
        metavar="MODEL[:SETUP]",
        help=f"the models are {', '.join(MODELS)}, and the setups {', '.join(SETUPS)}",
    )
    parser.add_argument("--backend", choices=BACKENDS, help="by default, both")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; with 0 it only checks")
    parser.add_argument("--profile", action="store_true", help="list the kernels' times too")
    parser.add_argument("--logs", help="a folder for what each engine prints")
    parser.add_argument("--patience", type=float, default=300, help="seconds for any one step")
    return parser.parse_args()


def _compare(options: argparse.Namespace, groups: dict[Any, list[Remote]], folder: str) -> None:
    engines = [engine for group in groups.values() for engine in group]
    for engine in engines:
        engine.send(Served.import_vllm)
    names = dict.fromkeys(model for model, _ in groups)
    models = {name: save(*MODELS[name], f"{folder}/{name}") for name in names}
    for (model, setup), group in groups.items():
        for engine in group:
            engine.receive()
            backend = {"attention_backend": BACKENDS[engine.name.split()[-1]]}
            engine.send(Served.start, f"{folder}/{model}", _OPTIONS | SETUPS[setup] | backend)
    for engine in engines:
        engine.say(engine.receive())

    answers = dict(zip(engines, _on_all(engines, Served.answer), strict=True))
    for (model, _), group in groups.items():
        _report(group, answers, models[model])
    for name, load in LOADS.items() if options.rounds else ():
        _on_all(engines, Served.throughput, load)
        for group in groups.values():
            _time(group, name, load, options.rounds)
    for engine in engines:
        engine.say(engine.call(Served.counts))
    for name, load in LOADS.items() if options.profile else ():
        for engine in engines:
            table = engine.call(Served.profile, load)
            engine.say(table and f"{name}: {table}")


def main() -> None:
    options = _parse()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that the compiles can be counted.
    if options.logs:
        os.makedirs(options.logs, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        groups = {
            run: [
                Remote(" ".join([*run, backend]), folder, options.logs, options.patience)
                for backend in ([options.backend] if options.backend else BACKENDS)
            ]
            for run in dict.fromkeys(options.runs)
        }
        engines = [engine for group in groups.values() for engine in group]
        try:
            _compare(options, groups, folder)
        finally:
            for engine in engines:
                engine.stop()
    sys.exit(any(engine.has_failed for engine in engines))


if __name__ == "__main__":
    main()
