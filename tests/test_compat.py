"""What we assume of other libraries' private code, and that only `_compat` assumes it."""

import ast
import gc
import inspect
import re
import weakref
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.backends.base import _choose_chains
from pymc.blocking import RaveledVars
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph

import bayesdrop as bd
from bayesdrop._compat import pymc as compat
from bayesdrop._compat.bambi import in_bambis_form
from bayesdrop._compat.pytensor import forget_ops, register_vectorize

LIBRARIES = ("pymc", "pytensor", "nutpie", "bambi")
PACKAGE = Path(bd.__file__).parent
# Public despite the underscore: those of named tuples, and Jupyter's.
PROTOCOLS = {"_replace", "_asdict", "_fields", "_make", "_repr_html_"}


@cache
def their_private_names():
    """Every private attribute or method that the libraries' source mentions."""
    roots = [Path(find_spec(name).origin).parent for name in LIBRARIES]
    source = "".join(path.read_text("utf-8") for root in roots for path in root.rglob("*.py"))
    return set(re.findall(r"(?:\.|def |\")(_[a-zA-Z]\w*)", source)) - PROTOCOLS


def private_uses(sources):
    """The libraries' private names that these modules import, reach for, or define for them."""
    imported, defined, read, reached = set(), set(), set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{a.name}".strip(".") for a in node.names)
            imported |= {p for p in paths if p.startswith(LIBRARIES) and re.search(r"\._[^_]", p)}
        elif isinstance(node, ast.ClassDef):
            for item in node.body:
                targets = getattr(item, "targets", [getattr(item, "target", item)])
                names = (part for target in targets for part in getattr(target, "elts", [target]))
                defined |= {getattr(part, "id", getattr(part, "name", "")) for part in names}
        elif isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", "") in ("self", "cls")
            if is_own and isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
            elif isinstance(node.ctx, ast.Load):
                read.add(node.attr)
            reached.add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            reached |= {arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)}
    # A name is ours if we both define and read it. If we only define it, it is for them to read.
    return imported | ((reached | defined) - (defined & read)) & their_private_names()


def test_no_other_module_uses_a_private_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"]
    assert private_uses(path.read_text("utf-8") for path in paths) == set()


@pytest.mark.parametrize(
    "source",
    [
        "from pymc.logprob.abstract import _logprob",
        "import nutpie._lib",
        "backend._clean_results(idata)",
        "copy._coords = graph._coords",
        "getattr(op, '_print_name')",
        "class RV:\n    _print_name = 'a', 'b'",
        "class Step:\n    def _progressbar_config(self): ...",
        "class Density:\n    def __init__(self):\n        self._pytensor_function = None",
    ],
)
def test_each_way_to_use_one_is_noticed(source):
    assert private_uses([source])


def test_a_registered_op_has_our_density_starting_point_and_name():
    class OddRV(compat.NamedRV):
        label, extended_signature = "Odd", "[rng]->[rng],()"

    compat.register_logp(OddRV)(lambda op, values, *_, **__: 2 * values[0])
    compat.register_support_point(OddRV)(lambda *_: pt.constant(7.0))
    rng = pt.random.shared_rng(seed=0)
    inner = rng.type()
    op = OddRV(inputs=[inner], outputs=list(pt.random.normal(rng=inner, return_next_rng=True)))
    with pm.Model() as model:
        rv = model.register_rv(op(rng), "odd")
    assert pm.logp(rv, 1.5).eval(mode="FAST_COMPILE") == 3
    assert model.initial_point() == {"odd": 7}
    assert "odd ~ Odd" in model.str_repr()


def test_the_log_likelihood_is_told_from_other_uses_of_a_density():
    seen = []

    def logp(value, mu):
        seen.append(compat.is_computing_log_likelihood())
        return -((value - mu) ** 2)

    with pm.Model() as model:
        pm.CustomDist("y", pm.Flat("mu"), logp=logp, observed=1.0)
    model.logp()
    assert set(seen) == {False}
    idata = az.from_dict({"posterior": {"mu": np.zeros((1, 2))}})
    options = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    pm.compute_log_likelihood(idata, model=model, **options)
    assert seen[-1]


def test_a_twin_hides_initial_values_and_a_cloned_graph_keeps_its_coords():
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        w = pm.Normal("w", dims="side", initval=[1.0, 2.0])
    with pytest.raises(NotImplementedError):
        fgraph_from_model(model)
    graph, _ = fgraph_from_model(compat.without_initvals(model))
    clone, twins = compat.clone_model_graph(graph)
    assert twins[graph.outputs[0]] is clone.outputs[0] is not graph.outputs[0]
    copy = model_from_fgraph(clone, mutate_fgraph=True)
    assert copy.coords == {"side": ("left", "right")}
    assert copy.dim_lengths["side"].eval(mode="FAST_COMPILE") == 2
    assert list(model.rvs_to_initial_values[w]) == [1.0, 2.0]


def test_nuts_follows_our_function_and_not_the_model():
    with pm.Model():
        pm.Normal("x", shape=1)
        nuts = pm.NUTS(
            logp_dlogp_func=compat.as_logp_dlogp_func(lambda x: (-((x[0] - 50) ** 2) / 2, 50 - x)),
            rng=0,
        )
    point = RaveledVars(np.array([45.0]), ())
    for _ in range(50):
        point, _ = nuts.astep(point)
    assert abs(point.data[0] - 50) < 4


def test_the_progress_bar_shows_what_a_step_lists(capsys, monkeypatch):
    class Still(compat.Step):
        shown = {"mood": ("Mood", ".2f")}  # noqa: RUF012
        stats_dtypes_shapes = {"mood": (float, []), "diverging": (bool, [])}  # noqa: RUF012

        def __init__(self, model):
            self.vars = model.value_vars

        def step(self, point):
            return point, [{"mood": 0.731, "diverging": False}]

    monkeypatch.setenv("COLUMNS", "200")
    with pm.Model() as model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        pm.Normal("x")
        pm.sample(5, tune=0, chains=1, step=Still(model=model), compute_convergence_checks=False)
    assert re.search(r"Mood.*0\.73", capsys.readouterr().out, re.S)


def test_what_pymc_says_when_it_has_no_draws():
    with pytest.raises(ValueError, match=compat.NO_DRAWS):
        _choose_chains([[]], tune=0)


def test_a_registered_op_is_batched_in_our_way():
    class Same(pytensor.compile.ViewOp):
        pass

    register_vectorize(Same)(lambda op, node, x: op.make_node(x))
    x, batch = pt.scalar(), pt.vector()
    assert type(pytensor.graph.vectorize_graph(Same()(x), {x: batch}).owner.op) is Same


def test_forgetting_ops_frees_one_that_the_rewriters_have_seen():
    class Copy(pytensor.graph.Op):
        itypes = otypes = [pt.dscalar]  # noqa: RUF012

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0]

    op, x = Copy(), pt.dscalar()
    pytensor.function([x], op(x), mode="FAST_COMPILE")
    held = weakref.ref(op)
    del op
    gc.collect()
    assert held() is not None
    forget_ops()
    gc.collect()
    assert held() is None


def test_bambi_takes_the_arguments_that_we_pass():
    from bambi.backend import PyMCModel

    class Recorder:
        def _clean_results(self, *args, **kwargs):
            return inspect.signature(PyMCModel._clean_results).bind(self, *args, **kwargs).arguments

    bound = in_bambis_form(Recorder(), "draws", omit_offsets=True)
    assert list(bound.items())[1:] == [
        ("idata", "draws"),
        ("omit_offsets", True),
        ("include_response_params", False),
    ]
