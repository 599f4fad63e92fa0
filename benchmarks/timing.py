"""Timing two things side by side, and reporting their ratio."""

import time
from collections.abc import Callable


def best_times(*calls: Callable[[], object], rounds: int = 7, repeat: int = 5) -> list[float]:
    """Each call's least time in seconds. They take turns, so that all meet the same noise."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for k, call in enumerate(calls):
            for _ in range(repeat):
                start = time.perf_counter()
                call()
                best[k] = min(best[k], time.perf_counter() - start)
    return best


def report(work: str, ours: float, peer: float, unit: str, target: str) -> None:
    figures = f"{ours:9.4g} against {peer:9.4g} {unit:<6}"
    print(f"{work:<62} {figures} ratio {ours / peer:7.3g}   target {target}", flush=True)
