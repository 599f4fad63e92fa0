"""JAX is optional and slow to import, so the first graph bound for it loads its forms."""

from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, node_rewriter
from pytensor.graph.rewriting.basic import in2out

from bayesdrop._graph.expectations.kernel_op import RowMeans
from bayesdrop._numerics.extras import needs_extra


@node_rewriter([RowMeans])
def bayesdrop_load_jax_forms(fgraph: FunctionGraph, node: Apply) -> None:
    with needs_extra("jax"):
        from bayesdrop._graph.expectations import jax_forms  # noqa: F401 (it registers them)


optdb.register("bayesdrop_load_jax_forms", in2out(bayesdrop_load_jax_forms), "jax", position=100)
