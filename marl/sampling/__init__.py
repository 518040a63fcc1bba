"""The sampler: from ticks to rows, across births, deaths, resets and cuts."""
