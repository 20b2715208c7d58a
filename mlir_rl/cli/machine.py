"""`mlir-rl inspect --machine`."""

from mlir_rl.benchmarks import operators
from mlir_rl.cli.output import print_json
from mlir_rl.machine import core_count, host
from mlir_rl.measure.meter import Meter
from mlir_rl.tuning.noise import TOLERABLE, measure_noise
from mlir_rl.tuning.peak import measure_peak

_ADVICE = (
    "This machine is too noisy to tell close schedules apart. Stop other work, or use fewer workers than cores; "
    "if that is not enough, turn off SMT and frequency scaling, or use a machine that is not shared."
)
_ELEMENTS_BEYOND_CACHES = 1 << 25


def describe(as_json: bool) -> None:
    machine, cores = host(), core_count()
    with Meter(cache=False, workers=1) as meter:
        near, far = (measure_peak(operators.add(size).program, 1, meter) for size in (64, _ELEMENTS_BEYOND_CACHES))
        noise = measure_noise(meter)
    gflops, advice = max(near.gflops, far.gflops), _ADVICE if noise.median > TOLERABLE else None
    if as_json:
        facts = {"cpu": machine.name, "machine": machine.key, "cores": cores, "vector_bits": 8 * machine.vector_bytes}
        peaks = {"peak_gflops": gflops, "peak_cache_gibps": near.gibps, "peak_memory_gibps": far.gibps}
        noises = {"noise": noise.median, "worst_noise": noise.worst, "advice": advice}
        print_json({**facts, "cache_bytes": machine.caches, **peaks, **noises})
        return
    print(f"CPU: {machine.name}, {cores} usable cores")
    print(f"vectors: {machine.vector_registers} registers of {8 * machine.vector_bytes} bits")
    print(f"caches: {', '.join(f'L{level} {size >> 10:,} KiB' for level, size in enumerate(machine.caches, 1))}")
    print(f"peak of one core: {gflops:.0f} GFLOP/s in f32; {near.gibps:.0f} GiB/s in cache, {far.gibps:.0f} in memory")
    print(f"noise: a measurement differs from the last by {noise.median:.1%} at the median, {noise.worst:.1%} at worst")
    if advice:
        print(advice)
