"""Compiles the server's proto into the wheel.

A descriptor works with any Protobuf, where generated code would need one as new as its compiler.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class DescriptorHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        descriptor = f"{self.folder.name}/inference.binpb"
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--descriptor_set_out={descriptor}"]
        in_sdist = Path(self.root, "proto")
        protos = in_sdist if in_sdist.exists() else Path(self.root).parents[1] / "proto"
        subprocess.run([*protoc, "-I.", "bitsift/v1/inference.proto"], cwd=protos, check=True)
        build_data["force_include"][descriptor] = "bitsift/inference.binpb"
