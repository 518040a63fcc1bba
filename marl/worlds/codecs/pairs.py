"""Masks in which the legal targets depend on the verb.

A row of such a mask has a flag for each option of each choice, as any mask has, and then a table
[verbs, options of the other choices]. An action is legal if both allow it. So a row's width tells
whether it has a table, and a table of True adds nothing.
"""

import numpy as np

from marl.worlds.codecs.parts import Array


def widened(masks: Array, width: int) -> Array:
    """Masks with the same meaning, at least this wide."""
    missing = width - masks.shape[1]
    return np.hstack([masks, np.ones((len(masks), missing), np.bool_)]) if missing > 0 else masks


class Pairs:
    """Where the verb and the other choices lie among an action's options."""

    def __init__(self, sizes: Array, verb: int) -> None:
        self.verb, self.verbs = verb, int(sizes[verb])
        """The choice that is drawn first, and how many options it has."""
        self.order = [verb, *(choice for choice in range(len(sizes)) if choice != verb)]
        self._options, start = int(sizes.sum()), int(sizes[:verb].sum())
        self.verb_options = slice(start, start + self.verbs)
        self.other_options = np.delete(np.arange(self._options), self.verb_options)
        self.other_sizes = np.delete(sizes, verb)
        self.other_starts = np.cumsum(self.other_sizes) - self.other_sizes
        self.shape = self.verbs, len(self.other_options)
        self.size = self.verbs * len(self.other_options)

    def tables(self, masks: Array) -> Array:
        """[rows, verbs, other options], of masks of either width."""
        tables: Array = masks[:, self.verb_options, None] & masks[:, None, self.other_options]
        if masks.shape[1] > self._options:
            tables &= masks[:, self._options :].reshape(tables.shape)
        return tables

    def given(self, masks: Array, verbs: Array) -> Array:
        """Masks without tables, of what is legal with each row's verb."""
        flags = masks[:, : self._options].copy()
        if masks.shape[1] > self._options:
            tables = masks[:, self._options :].reshape(len(masks), *self.shape)
            flags[:, self.other_options] &= tables[np.arange(len(masks)), verbs]
        return flags

    def settled(self, flags: Array, tables: Array) -> Array:
        """Rows in which each legal verb has a legal target. An empty table counts as none."""
        by_flags = self.tables(flags)
        tables = tables & by_flags
        by_choice = np.logical_or.reduceat(tables, self.other_starts, axis=2)
        possible = np.asarray(by_choice.all(axis=2))
        if (empty := ~possible.any(axis=1)).any():
            tables[empty], possible[empty] = by_flags[empty], flags[empty, self.verb_options]
        tables &= possible[:, :, None]
        masks = np.hstack([flags, tables.reshape(len(flags), self.size)])
        masks[:, self.verb_options], masks[:, self.other_options] = possible, tables.any(axis=1)
        return masks
