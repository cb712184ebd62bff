"""Tests and measures bitsift on a machine with a GPU. docs/gpu-speed.md says how to use it."""
