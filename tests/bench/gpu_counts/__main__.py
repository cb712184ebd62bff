"""Counts what the GPU kernels do on layers of real sizes, and fails if a count is past its limit.

PYTHONPATH=tests/bench ptxsim/run python -m gpu_counts KERNEL_BENCH [GROUP...]

All groups run by default. A bound is the least time that one resource of an H100 would allow, as in
ptxsim's own report. It is no measurement.
"""

import os
import sys

from gpu_counts import attention, gemm, recurrent, sampling, sass, steps

SKIPPED = 77
GROUPS = {
    "sass": sass.figures,
    "steps": steps.figures,
    "gemm": gemm.figures,
    "attention": attention.figures,
    "recurrent": recurrent.figures,
    "sampling": sampling.figures,
}


def main() -> int:
    program, *groups = sys.argv[1:]
    if "ptxsim" not in os.environ.get("LD_LIBRARY_PATH", ""):
        print("These counts come from ptxsim, which is not in use.")
        return SKIPPED
    missed = False
    for group in groups or GROUPS:
        for case, figures in GROUPS[group](program):
            print(f"{case:26}", *figures, sep="  ", flush=True)
            missed |= not all(figure.holds() for figure in figures)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
