"""Compiling with NVRTC, which needs no device."""

import ctypes
import functools
import re


@functools.cache
def load_library():
    """NVRTC, or None if it is not installed."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except ImportError, RuntimeError:
        return None


def _merge_sources(sources):
    """One translation unit, with each source in its own namespace."""
    merged = ""
    for index, source in enumerate(sources):
        body = source.replace('extern "C" ', "")
        undefines = "".join(f"#undef {name}\n" for name in re.findall(r"#define (\w+)", source))
        merged += f"namespace source{index} {{\n{body}\n}}\n{undefines}"
    return merged


def _read_output(program, kind):
    nvrtc = load_library()
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value + 1)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, output)
    return output.value.decode()


def _compile_source(source, architecture):
    """The log, which is empty if there is no error or warning, and the PTX."""
    nvrtc = load_library()
    program = ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    options = f"-arch={architecture}".encode(), b"--diag-suppress=177,550"  # unused variables
    status = nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(*options))
    log = _read_output(program, "ProgramLog") or (f"status {status}" if status else "")
    assembly = "" if status else _read_output(program, "PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log, assembly


def collect_diagnostics(sources):
    """The errors and warnings from compiling `sources` to machine code."""
    return _compile_source(_merge_sources(sources), "sm_90")[0]


def compile_to_ptx(source):
    log, assembly = _compile_source(source, "compute_90")
    assert not log, log
    return assembly
