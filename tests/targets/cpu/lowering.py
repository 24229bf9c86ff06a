from netkiln import passes
from netkiln.targets import cpu


def lowered(graph, **options):
    """The graph of the tuned kernels' own operators, which the reference can run."""
    return cpu.lower(passes.optimize(graph), cpu.Options(**options))
