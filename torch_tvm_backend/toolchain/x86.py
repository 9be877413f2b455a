"""The CPU's name, the x86-64 levels for which exported models are built, and how C code tests a CPU for one."""

import contextlib
from pathlib import Path

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "sahf")
_V3 = (*_V2, "avx", "avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# By the bytes in a vector: the level, and every feature that LLVM may use at it.
X86_LEVELS = {16: ("x86-64-v2", _V2), 32: ("x86-64-v3", _V3), 64: ("x86-64-v4", _V4)}
# (leaf, bit of ECX) in CPUID, for the features that older compilers' __builtin_cpu_supports does not know
_CPUID = {
    "cx16": (1, 13),
    "movbe": (1, 22),
    "xsave": (1, 26),
    "f16c": (1, 29),
    "sahf": (0x80000001, 0),
    "lzcnt": (0x80000001, 5),
}


def cpu_info(field: str, default: str = "") -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return default


def feature_test(feature: str) -> str:
    """A C expression that is true on a CPU with this feature."""
    if feature == "dotprod":  # Arm's: HWCAP_ASIMDDP in AT_HWCAP
        return "({ unsigned long getauxval(unsigned long); getauxval(16) >> 20 & 1; })"
    if feature not in _CPUID:
        return f'__builtin_cpu_supports("{feature}")'
    leaf, bit = _CPUID[feature]
    cpuid = f'unsigned a = {leaf:#x}, b, c = 0, d; __asm__("cpuid" : "+a"(a), "=b"(b), "+c"(c), "=d"(d));'
    return f"({{ {cpuid} c >> {bit} & 1; }})"
