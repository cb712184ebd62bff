"""Tests and measures bitsift on a machine with a GPU: see docs/contributors/gpu-check.md."""
