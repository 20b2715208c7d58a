"""IREE's `llvm-cpu` back end for the host CPU, on the same linalg text."""

from functools import partial

from iree import compiler, runtime

from mlir_rl.baselines.contender import Case, Runner

_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-input-demote-f64-to-f32=false"]


def prepare(case: Case) -> dict[str, Runner]:
    if case.threads > 1:
        runtime.flags.parse_flags(f"--task_topology_group_count={case.threads}")
    config = runtime.Config("local-task" if case.threads > 1 else "local-sync")
    arguments = [runtime.asdevicearray(config.device, each) for each in case.inputs]
    runners = {}
    for name, tiling in (("plain", "false"), ("data tiling", "true")):
        flags = [*_FLAGS, f"--iree-opt-data-tiling={tiling}"]
        binary = compiler.compile_str(case.code, target_backends=["llvm-cpu"], extra_args=flags)
        module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, binary), config)
        runners[name] = Runner(partial(module.main, *arguments), lambda result: result.to_host())
    return runners
