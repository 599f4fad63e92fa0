"""A slider over figures that were drawn beforehand, so that it needs no kernel."""

from base64 import b64encode
from io import BytesIO

import matplotlib.pyplot as plt
from IPython.display import HTML
from PIL import Image

SHOW_ONE = (
    "this.closest('div').querySelectorAll('img')"
    ".forEach((image, k) => image.style.display = k == this.value ? '' : 'none')"
)


def as_png(figure):
    """In 64 colours, which keeps a saved notebook small."""
    drawn, small = BytesIO(), BytesIO()
    figure.savefig(drawn, format="png")
    plt.close(figure)
    Image.open(drawn).quantize(64).save(small, format="png", optimize=True)
    return b64encode(small.getvalue()).decode()


def slider(label, draw, values):
    """`draw` takes each of the values, and returns a figure."""
    images = "".join(
        f'<img src="data:image/png;base64,{as_png(draw(value))}" alt="{label} {value:g}"'
        f' style="{"display: none" if k else ""}">'
        for k, value in enumerate(values)
    )
    handle = f'type="range" max="{len(values) - 1}" value="0" oninput="{SHOW_ONE}"'
    return HTML(
        f'<div><p><label>{label}: {values[0]:g} <input {handle} style="width: 20em">'
        f" {values[-1]:g}</label></p>{images}</div>"
    )
