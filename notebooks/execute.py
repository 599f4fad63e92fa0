"""Execute the notebooks in place: `python -m notebooks.execute [prefix ...]`."""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def client_for(notebook):
    return NotebookClient(
        notebook,
        timeout=900,
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": FOLDER}},
    )


def main(prefixes):
    for prefix in prefixes:
        if not any(path.name.startswith(prefix) for path in NOTEBOOKS):
            sys.exit(f"No notebook starts with {prefix!r}: {[path.name for path in NOTEBOOKS]}")
    for path in NOTEBOOKS:
        if path.name.startswith(tuple(prefixes) or ""):
            print(path.name, end=" ", flush=True)
            started = time.monotonic()
            nbformat.write(client_for(nbformat.read(path, as_version=4)).execute(), path)
            print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
