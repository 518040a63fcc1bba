"""Tree search in turn-based games without chance or hidden information."""
