"""Writes tests/fixtures/codecs.json: the value of every code, from outside libraries.

Values are strings, as JSON has no NaN. Needs ml_dtypes, scipy and torch.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from scipy.stats import norm

TYPES = {
    "fp4": (ml_dtypes.float4_e2m1fn, 4),
    "fp6": (ml_dtypes.float6_e3m2fn, 6),
    "fp8": (ml_dtypes.float8_e4m3fn, 8),
    "fp8e5m2": (ml_dtypes.float8_e5m2, 8),
}


def normal_float() -> list[float]:
    """QLoRA's definition: evenly spaced quantiles, eight above zero and seven below."""
    outermost = 0.9677083
    above = norm.ppf(torch.linspace(outermost, 0.5, 9)[:-1])
    below = -norm.ppf(torch.linspace(outermost, 0.5, 8)[:-1])
    values = np.sort(np.array([*above, 0, *below], dtype=np.float32))
    return [float(value) for value in values / values.max()]


if __name__ == "__main__":
    tables = {
        name: [float(value) for value in np.arange(1 << bits, dtype=np.uint8).view(dtype)]
        for name, (dtype, bits) in TYPES.items()
    }
    tables["nf4"] = normal_float()
    text = json.dumps({name: [repr(value) for value in table] for name, table in tables.items()})
    (Path(__file__).resolve().parents[1] / "fixtures" / "codecs.json").write_text(text + "\n")
