"""Answers `benchmarks.against_release` from whichever checkout is on the path, through public calls alone."""

import json
import sys
import time
import timeit
import warnings
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np

import mlir_rl


class Server:
    def open(self, files: list[str]) -> None:
        """Roots are timed now, since an environment does that once for each program."""
        self._env = cast(Any, gym.make("mlir_rl:MlirRL-v0", files=files, cache=False).unwrapped)
        for benchmark in self._env.benchmarks:
            self.play(benchmark.name, ["v1"])

    def play(self, name: str, schedules: list[str]) -> tuple[float, list[float | None]]:
        """The seconds that these episodes took, and the time that each was paid for."""
        start, times = time.perf_counter(), []
        for text in schedules:
            self._env.reset(options={"benchmark": name})
            ended = False
            for tag, step in mlir_rl.Schedule.parse(text).steps:
                *_, ended, _, info = self._env.apply(f"{tag}: {step}")
            while not ended:
                *_, ended, _, info = self._env.apply("stop")
            times.append(info["exec_time_ns"])
        return time.perf_counter() - start, times

    def compile(self, file: str, schedules: list[str]) -> None:
        program, random = mlir_rl.Program.from_file(file), np.random.default_rng(0)
        arguments = [_aligned(random.standard_normal(b.shape).astype(b.dtype)) for b in program.signature.arguments]
        kernels = [mlir_rl.compile(program, schedule) for schedule in schedules]
        out = kernels[0](*arguments)
        self._calls = [partial(kernel, *arguments, out=out) for kernel in kernels]

    def time(self, seconds: float) -> list[float]:
        """The least seconds a call, for each compiled schedule."""
        counts = [min(200, max(1, int(seconds / timeit.timeit(call, number=1)))) for call in self._calls]
        return [min(timeit.repeat(call, repeat=n, number=1)) for call, n in zip(self._calls, counts, strict=True)]


def _aligned(array: np.typing.NDArray[Any]) -> np.typing.NDArray[Any]:
    memory = np.empty(array.nbytes + 4096, np.uint8)
    copy = memory[-memory.ctypes.data % 4096 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    server = Server()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(*arguments)), flush=True)
