"""Files saved by a release still open, and programs written against it still run."""

import json
from pathlib import Path

import numpy as np
import pytest

import bayesdrop as bd
from tests.release import record

HERE = Path(__file__).parent
FILES, SNAPSHOTS = sorted(HERE.glob("*/*.nc")), sorted(HERE.glob("*/signatures.json"))
# The first two releases recorded a normal y calibrated. These are its moments in 9a8bfd7 without.
UNCORRECTED = json.loads((HERE / "uncorrected.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize(("release", "files"), [("a09e168", 12), ("9a8bfd7", 27), ("57ac80b", 31)])
def test_each_release_is_whole(release, files):
    assert len(list(HERE.glob(f"{release}/*.nc"))) == files
    assert HERE / release / "signatures.json" in SNAPSHOTS


# With so few draws, ArviZ distrusts some rows' weights.
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.filterwarnings("ignore:The sparse prior's scales")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_saved_file_gives_what_it_gave(path, tmp_path):
    name, expected = path.stem, json.loads(path.with_suffix(".json").read_text())
    builder, idata = bd.load(path)
    assert isinstance(builder, record.CASES[name][0])
    assert builder.classes == expected["classes"]
    builder.save(tmp_path / "again.nc", idata)
    for loaded in ((builder, idata), bd.load(tmp_path / "again.nc")):
        found = record.results(name, *loaded)
        for key, values in expected["results"].items():
            # The expectation of a softmax is a coarse quadrature, whose points are no promise.
            coarse = name == "glm-categorical" and key.startswith("elpd")
            tolerance = 1e-2 if coarse else 1e-5 if key.startswith("elpd") else 1e-9
            np.testing.assert_allclose(found[key], values, tolerance, 1e-12, err_msg=key)

    uncorrected = UNCORRECTED.get(f"{path.parent.name}/{name}")
    y = record.responses(name, builder, idata, noise="posterior")
    now, se = record.moments(y, np.array(expected["y"]["center"]))
    then, its_se = np.array(uncorrected or expected["y"]["moments"])
    assert np.all(abs(now - then) <= 5 * np.hypot(se, its_se))


def breaks(old, new, where=""):
    """Every way in which a use that `old` allowed would fail with `new`, or change its meaning."""
    if new is None or old.keys() != new.keys():
        return [f"{where} is gone, or is another kind of thing"]
    found = [f"{where} is no {base}" for base in old.get("bases", []) if base not in new["bases"]]
    for name, member in old.get("members", {}).items():
        found += breaks(member, new["members"].get(name), f"{where}.{name}")
    before, after = old.get("parameters", []), new.get("parameters", [])
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(after)}
    for place, (name, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            if kind not in (other[1] for other in after):
                found.append(f"{where} lost *{name}")
        elif name not in places:
            found.append(f"{where} lost {name}")
        else:
            new_place, new_kind, new_default = places[name]
            moved = kind in POSITIONAL and new_place != place
            if moved or new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                found.append(f"{where} takes {name} in another way")
            if default is not None and new_default != default:
                found.append(f"{where} has another default for {name}")
    return found + [
        f"{where} now needs {name}"
        for name, kind, default in after
        if default is None and not kind.startswith("VAR_") and name not in (p[0] for p in before)
    ]


@pytest.mark.parametrize("path", SNAPSHOTS, ids=lambda path: path.parent.name)
def test_the_public_signatures_are_compatible(path):
    objects, faults = record.public_objects(), []
    for name, old in json.loads(path.read_text()).items():
        if name.startswith("("):  # Programs receive these, and never construct them.
            del old["members"]["__init__"]
        new = record.describe(objects[name], inherited=True) if name in objects else None
        faults += breaks(old, new, name)
    # The changelog lists these.
    changed = "default for calibrate", "loo_pit has another default for noise"
    assert not [fault for fault in faults if not fault.endswith(changed)]


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda x, n=1, *, rate=0.5, **rest: 0, None),
        (lambda x, n=1, more=2, *, also=3, rate=0.5, **options: 0, None),
        (lambda x=0, n=1, rate=0.5, **rest: 0, None),
        (lambda X, n=1, *, rate=0.5, **rest: 0, "lost x"),
        (lambda x, more=2, n=1, *, rate=0.5, **rest: 0, "takes n in another way"),
        (lambda x, *, n=1, rate=0.5, **rest: 0, "takes n in another way"),
        (lambda x, /, n=1, *, rate=0.5, **rest: 0, "takes x in another way"),
        (lambda x, n=1, *, rate=0.3, **rest: 0, "another default for rate"),
        (lambda x, n, *, rate=0.5, **rest: 0, "another default for n"),
        (lambda x, n=1, *, seed, rate=0.5, **rest: 0, "now needs seed"),
        (lambda x, n=1, *, rate=0.5: 0, "lost *rest"),
        (property(), "another kind"),
    ],
)
def test_the_check_allows_additions_and_nothing_else(new, fault):
    old = record.describe(lambda x, n=1, *, rate=0.5, **rest: 0)
    found = breaks(old, record.describe(new))
    assert fault in " ".join(found) if fault else not found


def test_the_check_sees_a_lost_member_and_a_lost_base():
    old = json.loads((HERE / "a09e168/signatures.json").read_text())
    assert "GLM.rate_selection is gone" in " ".join(
        breaks(old["GLM"], record.describe(bd.MLP), "GLM")
    )
    error = record.describe(bd.exceptions.UnaveragedMaskError)
    assert breaks(old["exceptions.UnsupportedModelError"], error, "It") == ["It is no ValueError"]
