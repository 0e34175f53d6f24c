"""Where `rescale: foldable` may divide a tensor by gains that need no step at run time."""

import numpy as np

from jqnn.graph.ir import Node
from jqnn.graph.sites import Site
from jqnn.ptq.plan import Plan


def sharing_gain(plan: Plan, site: Site) -> list[np.ndarray]:
    """The kernels of the layers that read this one's input, if they can all take one gain.

    That input has to be a product, as after a norm or a gate, since a factor then takes the gain.
    """
    readers = plan.graph.readers.get(site.node.input, ())
    names = [node.layer if node and node.op == "linear" else "" for node in readers]
    if site.is_nested or not set(names) <= plan.sites.keys() - plan.all_sites.tables.keys():
        return []
    source = plan.graph.producers.get(site.node.input)
    while source is not None and _is_offset_or_cast(source, plan):
        source = plan.graph.producers.get(source.input)
    is_alike = all(plan.spec(name) == plan.spec(site.node.layer) for name in names)
    is_product = source is not None and source.op == "mul"
    return [plan.sites[name].weight for name in names] if is_alike and is_product else []


def _is_offset_or_cast(node: Node, plan: Plan) -> bool:
    steps = node.options["body"].nodes if node.op == "map" else [node]
    is_alone = plan.graph.constants.issuperset(node.operands[1:])
    return is_alone and all(step.op in ("add", "convert") for step in steps)
