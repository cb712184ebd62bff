"""Writes tests/fixtures/vllm_exports.json: the settings of some exports, and the scheme that vLLM's
own code selects for each layer of them. It fails if vLLM selects none.

Only the modules that select are run, so it needs no GPU. Stubs stand in for the rest of vLLM.

Usage: make_vllm_fixture.py VLLM_PACKAGE_FOLDER BITSIFT_PROGRAM
Needs torch and compressed-tensors.
"""

import copy
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from safetensors import safe_open

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
QUANTIZATION = "vllm.model_executor.layers.quantization"
SELECTION = f"{QUANTIZATION}.compressed_tensors.compressed_tensors"
EXPERT_SELECTION = f"{SELECTION}_moe.compressed_tensors_moe"
REAL_MODULES = {
    SELECTION,
    EXPERT_SELECTION,
    f"{QUANTIZATION}.compressed_tensors.utils",
    f"{QUANTIZATION}.utils.config_utils",
}
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
EXPERT_MATRICES = {
    "mixtral": ("w1", "w3", "w2"),
    "qwen3_moe": ("gate_proj", "up_proj", "down_proj"),
}
EXPORTS = [
    ("llama", "--quantize fp8"),
    ("llama", "--quantize int4row"),
    ("llama", "--quantize int8row --rule v_proj=fp8 --rule layers.0.mlp=keep"),
    ("qwen3_moe", "--quantize fp8"),
    ("mixtral", "--quantize fp8 --rule self_attn=int4g16"),
    ("mixtral", "--quantize int4g16 --prune 0.34"),
    ("mixtral", "--quantize int8g16 --prune 0.34 --rule self_attn=fp8"),
]

Settings = dict[str, Any]


class Stub:
    """Any class of vLLM's that is not run. An instance is known by its class's name."""

    def __init__(self, *_arguments: Any, **_options: Any) -> None:
        self.packed_modules_mapping = FUSED

    @staticmethod
    def get_min_capability() -> int:
        return 0


class StubModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "current_platform":
            return mock.Mock(**{"is_rocm.return_value": False}, get_device_capability=lambda: None)
        if name == "WNA16_SUPPORTED_BITS":
            return [4, 8]
        return type(name, (Stub,), {}) if name[0].isupper() else mock.Mock()


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: Path) -> None:
        self.package = package

    def find_spec(self, name: str, *_arguments: Any, **_options: Any) -> Any:
        top, *steps = name.split(".")
        if name in REAL_MODULES:
            path = self.package.joinpath(*steps).with_suffix(".py")
            return importlib.util.spec_from_file_location(name, path)
        if top == "vllm":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def quantized_layers(folder: Path) -> list[str]:
    """By vLLM's names, in which a layer's experts are one module, as are q, k and v."""
    layers = set()
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "pt") as tensors:
            names = tensors.keys()
        for name in names:
            if name.endswith(".weight_scale"):
                parent, _, module = name.removesuffix(".weight_scale").rpartition(".")
                fused = next((key for key, parts in FUSED.items() if module in parts), module)
                layers.add(re.sub(r"(\.experts)\..*", r"\1", f"{parent}.{fused}"))
    return sorted(layers)


def select_schemes(family: str, settings: Settings, layers: list[str]) -> dict[str, str]:
    selection = importlib.import_module(SELECTION).CompressedTensorsConfig
    select_for_experts = importlib.import_module(EXPERT_SELECTION).CompressedTensorsMoEMethod
    config = selection.from_config(copy.deepcopy(settings))
    schemes = {}
    for name in layers:
        if name.endswith(".experts"):
            layer = type("RoutedExperts", (), {"moe_config": None})()
            names = EXPERT_MATRICES[family]
            layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name = names
            scheme = select_for_experts.get_moe_method(config, layer, name)
        else:
            scheme = config.get_scheme(type("Linear", (), {})(), name)
        schemes[name] = type(scheme).__name__
        assert schemes[name].startswith("CompressedTensors"), f"{name} would not be quantized"
    return schemes


def export(program: str, family: str, flags: str) -> tuple[Settings, list[str]]:
    with tempfile.TemporaryDirectory() as temporary:
        model, out = Path(temporary) / "model", Path(temporary) / "out"
        shutil.copytree(FIXTURES / "models" / family, model)
        shutil.copytree(FIXTURES / "text" / "tiny", model, dirs_exist_ok=True)
        command = [program, "quantize", str(model), "--output", str(out), "--method", "round"]
        command += ["--calibration", str(ROOT / "LICENSE"), "--export", "compressed-tensors"]
        subprocess.run([*command, *flags.split()], check=True, capture_output=True)
        settings = json.loads((out / "config.json").read_text())["quantization_config"]
        return settings, quantized_layers(out)


def main() -> None:
    package, program = sys.argv[1:]
    sys.meta_path.insert(0, Finder(Path(package)))
    cases = []
    for family, flags in EXPORTS:
        settings, layers = export(program, family, flags)
        schemes = select_schemes(family, settings, layers)
        cases.append({"family": family, "flags": flags, "settings": settings, "schemes": schemes})
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (FIXTURES / "vllm_exports.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
