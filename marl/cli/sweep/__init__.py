"""marl sweep: a grid of `marl train` or `marl league` command lines, and their results."""
