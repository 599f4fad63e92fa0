"""Redraw the graphs of the index: `python -m models.draw_graphs`. Needs Graphviz's `dot`."""

from importlib import import_module
from pathlib import Path

import pymc as pm

from models import NAMES

if __name__ == "__main__":
    for name in NAMES:
        module = import_module(f"models.{name}")
        graph = pm.model_to_graphviz(module.build(*module.load()))
        (Path(__file__).parent / "graphs" / f"{name}.svg").write_bytes(graph.pipe(format="svg"))
