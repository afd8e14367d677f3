"""Run the CUDA tests, then one round of the speed benchmark. Writes reports/gpu-check.md."""

import subprocess
import sys
import time

import torch

from benchmarks.measure import ROOT


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA GPU, and torch sees none.")
    out, started = ROOT / "reports" / "gpu-check.md", time.monotonic()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("")
    commands = {
        "CUDA tests": ["pytest", "-q", "tests/test_cuda.py"],
        "Benchmark": ["benchmarks.speed", "--device", "cuda", "--rounds", "1", "--out", str(out)],
    }
    codes = {
        name: subprocess.run([sys.executable, "-m", *words], cwd=ROOT).returncode for name, words in commands.items()
    }
    outcomes = " ".join(f"{name}: {'FAILED' if code else 'passed'}." for name, code in codes.items())
    with out.open("a") as file:
        file.write(f"\n{outcomes} Together they took {time.monotonic() - started:.0f} s.\n")
    print(f"{outcomes} Results: {out}")
    sys.exit(any(codes.values()))


if __name__ == "__main__":
    main()
