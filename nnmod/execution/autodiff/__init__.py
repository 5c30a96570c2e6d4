"""Forward-mode differentiation of a graph, which gives exact curvature products."""
