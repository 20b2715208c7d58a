"""Which instructions native code may hold, and whether this CPU has them."""

import platform
import re
from ctypes import c_char_p
from functools import cache

from mlir_rl.runtime.llvm import call

NATIVE, AARCH64 = "native", "aarch64"
_V2 = ("cx16", "sahf", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
_NEVER_GENERATED = re.compile(
    "xsave.*|rd.*|sha.*|sm[34]|v?aes|v?pclmul.*|cl.*|amx.*|movdir.*|pr(fchw|efetchi)|(wide)?kl|crc32|enqcmd|fsgsbase"
    "|hreset|invpcid|lwp|mwaitx|pconfig|pku|ptwrite|rtm|serialize|sgx|shstk|tsxldtrk|uintr|usermsr|waitpkg|wbnoinvd"
)
"""LLVM uses these only where code names them, and CPUs with the same vector instructions differ in them."""


@cache
def description(isa: str) -> tuple[bytes, bytes]:
    """LLVM's name for the CPU, and the features that it has besides those which the name implies."""
    if isa != NATIVE:
        return b"generic" if isa == AARCH64 else isa.encode(), b""
    # Only AMD has SSE4a, and a rare shuffle is not worth tying a kernel to one maker.
    features = call("GetHostCPUFeatures", result=c_char_p).replace(b"+sse4a", b"-sse4a")
    # With AVX-512's bf16 extension, LLVM's vectorizer writes masked loads on which its code generator aborts.
    # The last mention wins. The first one stays, since saved kernels may list the extension among their needs.
    features += b",-avx512bf16" * (b"+avx512bf16" in features)
    return call("GetHostCPUName", result=c_char_p), features


def triple(isa: str) -> bytes:
    if isa == NATIVE:
        return call("GetDefaultTargetTriple", result=c_char_p)
    return f"{AARCH64 if isa == AARCH64 else 'x86_64'}-unknown-linux-gnu".encode()


@cache
def needed(isa: str) -> list[str]:
    """What a CPU must have to run code for `isa`: its architecture, and then its extensions."""
    own = [each[1:] for each in description(NATIVE)[1].decode().split(",") if each.startswith("+")]
    extensions = own if isa == NATIVE else _LEVELS[isa]
    return [platform.machine(), *sorted(each for each in extensions if not _NEVER_GENERATED.fullmatch(each))]


def lacking(instructions: list[str]) -> list[str]:
    own = needed(NATIVE)
    return [each for each in instructions if each not in own]
