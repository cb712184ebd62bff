"""Choosing a token from a large vocabulary."""

from gpu_counts.profile import Figure, Report, count


def figures(program: str) -> Report:
    total = count(program, "sample/llama3_greedy", "Sample")
    yield "greedy", [Figure("local bytes", total["local_bytes"], 0)]
