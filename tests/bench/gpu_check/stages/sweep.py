"""Every kernel, tile and split-K of a product, for each shape and batch: timed, and checked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_check.cases import FORMAT, ZERO_POINT_FORMAT, Operations, layers
from gpu_check.results import Fields
from gpu_check.running import run_gpu_bench
from gpu_check.visit import Case, Visit

TOKENS: tuple[int, ...] = (1, 2, 4, 8, 16, 17, 32, 64, 65, 128, 256, 512, 1024, 2048)
OTHER_FORMATS_TOKENS = (1, 16, 64, 512)
SPLITS = (1, 2, 3, 4, 6, 8, 16)
SLICE_MB = (16, 64, 256)
LEAST_DENSE_TOKENS = 64


@dataclass(frozen=True)
class Tile:
    name: str
    rows: int
    tokens: int
    batches: range  # that the back end lets it take, and in which it may win


TILES = (
    Tile("smallbatch8", 32, 8, range(1, 9)),
    Tile("smallbatch16", 64, 16, range(2, 17)),
    Tile("tiled32", 128, 32, range(8, 129)),
    Tile("tiled64", 128, 64, range(32, 1025)),
    Tile("hopper64", 128, 64, range(8, 1 << 14)),
    Tile("hopper128", 128, 128, range(65, 1 << 14)),
)


def variants(visit: Visit, rows: int, tokens: int) -> Iterator[Fields]:
    """The back end's own choice comes first."""
    yield {}
    multiprocessors = visit.device["multiprocessors"]
    has_wgmma = visit.device["architecture"] == 90 and "wgmma" not in visit.disabled
    for tile in TILES:
        if tokens not in tile.batches or (tile.name.startswith("hopper") and not has_wgmma):
            continue
        blocks = math.ceil(rows / tile.rows) * math.ceil(tokens / tile.tokens)
        for splits in visit.pick(SPLITS, (1, 3)):
            # The scratch memory has room for no more.
            if splits == 1 or (
                blocks <= multiprocessors and blocks * splits <= 4 * multiprocessors
            ):
                yield {"tile": tile.name, "splits": splits}
    if tokens >= LEAST_DENSE_TOKENS:
        yield from ({"tile": "cublas", "slice_mb": size} for size in visit.pick(SLICE_MB, (1,)))


def cases(visit: Visit) -> Iterator[Case]:
    timed = Operations(visit.gpu(), visit.pick(0.01, 0))
    llama, qwen = layers(visit)
    plan = [(llama, FORMAT, TOKENS), (qwen, FORMAT, TOKENS)]
    plan += [(llama, form, OTHER_FORMATS_TOKENS) for form in (ZERO_POINT_FORMAT, "int8g32")]
    if visit.simulated:
        plan = [(llama, FORMAT, (1, 8, 65))]
    for layer, form, batches in plan:
        for matrix, product in layer.products().items():
            for tokens in batches:
                for variant in variants(visit, sum(product["rows"]), tokens):
                    yield timed.product(layer, matrix, tokens, form, max(batches), True, **variant)


def run(visit: Visit) -> None:
    run_gpu_bench(visit, cases(visit))
