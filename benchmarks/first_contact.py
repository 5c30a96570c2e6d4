"""Check nnmod on a GPU, and then time it, within a time limit.

The checks run at the same time: tests/cuda with warnings as errors, the other tests marked `gpu`,
and the kernel tests under compute-sanitizer. The benchmark then has the machine to itself. Each
stage writes a log, and the exit status is 0 only if all of them pass.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECK_TIME_FRACTION = 0.4
INTERRUPT_SECONDS = 5  # for a stage that has timed out to print its report
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = [
    f"tests/cuda/test_cuda_{name}.py" for name in ("formulas", "passes", "detection", "kernels")
]
DESCRIBE_DEVICE = "import cupy; cupy.show_config(); assert cupy.arange(3).sum() == 3"


def list_checks(worker_count, extra_commands):
    """The command of each check, by name."""
    test_paths = sorted(ROOT.glob("tests/**/test_*.py"))
    marked_paths = [p for p in test_paths if "cuda" not in p.name and b"mark.gpu" in p.read_bytes()]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    return {
        "cuda-tests": [*PYTEST, "-n", str(worker_count), "-W", "error", "tests/cuda"],
        "marked-tests": [*PYTEST, "-m", "gpu", *map(str, marked_paths)],
        "memcheck": [*sanitizer, *PYTEST, *KERNEL_TESTS, "-k", "not cublas and not convolution"],
        "racecheck": [
            *sanitizer,
            "--tool=racecheck",
            *PYTEST,
            *KERNEL_TESTS,
            "-k",
            "one_kernel or span",
        ],
        **{f"check-{index}": shlex.split(line) for index, line in enumerate(extra_commands, 1)},
    }


def stop_process_group(process):
    for signal_number in signal.SIGINT, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(INTERRUPT_SECONDS)


def run_stage(name, command, output_directory, timeout):
    """Run `command`, print a line about it, and return whether it passed."""
    if not shutil.which(command[0]):
        print(f"{name}: FAILED, as {command[0]} is not on the PATH", flush=True)
        return False
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    log_path = output_directory / f"{name}.log"
    start_time = time.monotonic()
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0
        )
        try:
            status = "FAILED" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        finally:
            stop_process_group(process)
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    print(f"{name}: {status} after {time.monotonic() - start_time:.0f} s. {last_line}", flush=True)
    return status == "passed"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="for the logs")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit of all stages")
    parser.add_argument(
        "--workers", type=int, default=max(os.cpu_count() // 2, 1), help="for tests/cuda"
    )
    parser.add_argument(
        "--check", action="append", default=[], metavar="COMMAND", help="a further check"
    )
    parser.add_argument(
        "--benchmark",
        default=shlex.join([sys.executable, "benchmarks/gpu.py"]),
        metavar="COMMAND",
        help="replaces benchmarks/gpu.py; an empty one gives all the time to the checks",
    )
    return parser.parse_args()


def main():
    options = parse_arguments()
    deadline = time.monotonic() + options.seconds
    directory = options.output_directory
    directory.mkdir(parents=True, exist_ok=True)
    if not run_stage("device", [sys.executable, "-c", DESCRIBE_DEVICE], directory, options.seconds):
        return 1  # the tests would pass on the stand-in
    checks = list_checks(options.workers, options.check)
    timeout = (deadline - time.monotonic()) * (CHECK_TIME_FRACTION if options.benchmark else 1)
    with ThreadPoolExecutor(len(checks)) as executor:
        results = list(executor.map(lambda x: run_stage(*x, directory, timeout), checks.items()))
    if options.benchmark:
        command = shlex.split(options.benchmark)
        results.append(run_stage("benchmark", command, directory, deadline - time.monotonic()))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
