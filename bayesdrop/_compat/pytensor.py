"""What we use of PyTensor that it does not promise to keep."""

import gc

from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import OpToRewriterTracker

register_vectorize = _vectorize_node.register


def forget_ops() -> None:
    """PyTensor's rewriters remember every Op for good, and ours hold a copy of the data."""
    # They have no registry, but each refers to its class.
    for referrer in gc.get_referrers(OpToRewriterTracker):
        if type(referrer) is OpToRewriterTracker:
            referrer.get_trackers.cache_clear()
