"""Greedy `generate` with a static cache, through the back end and in eager PyTorch."""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from mlir_rl.cli.output import print_table
from mlir_rl.measure.cache import FOLDER_VARIABLE
from mlir_rl.process import environment

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M, a Llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_PROMPT, _TOKENS, _ROUNDS = "A compiler turns a program into machine code. It does so by", 64, 3


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def compare(repository: str, threads: int) -> list[str]:
    torch.compiler.reset()
    torch.set_num_threads(threads)
    eager = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    ours = copy.deepcopy(eager)
    ours.forward = torch.compile(ours.forward, backend="mlir_rl")
    prompt = transformers.AutoTokenizer.from_pretrained(repository)(_PROMPT, return_tensors="pt")
    settings = {**prompt, "do_sample": False, "min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS, "pad_token_id": 0}
    calls = [
        partial(ours.generate, **settings, cache_implementation="static"),
        partial(eager.generate, **settings, cache_implementation="static"),
        partial(eager.generate, **settings),  # its default cache may be the faster one
    ]
    first, *rounds = ([_timed(call) for call in calls] for _ in range(1 + _ROUNDS))
    is_same = all(torch.equal(each[0][0], each[1][0]) for each in (first, *rounds))
    own, *eagers = (min(each[number][1] for each in rounds) for number in range(len(calls)))
    rates = [f"{_TOKENS / seconds:.0f}" for seconds in (own, min(eagers))]
    return [*rates, f"{min(eagers) / own:.2f}", "yes" if is_same else "NO", f"{first[0][1]:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    rows = []
    for threads in parser.parse_args().threads:
        for name, repository in MODELS.items():
            with tempfile.TemporaryDirectory() as cache, environment({FOLDER_VARIABLE: cache}):
                rows.append([name, str(threads), *compare(repository, threads)])
    print_table(("model", "threads", "tokens/s", "eager", "ratio", "same tokens", "first call (s)"), rows)


if __name__ == "__main__":
    main()
