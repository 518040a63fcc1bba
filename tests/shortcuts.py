"""Work of the system and of libraries that no test can see, and that the tests therefore skip."""

import os


def skip_fsync(patch):
    """Only a power cut would tell. A killed process loses nothing that it has written."""
    patch.setattr(os, "fsync", lambda descriptor: None)


def skip_unused_wrappers(patch):
    """A C wrapper is for a function that is passed as a value, which numba's own never are."""
    from numba.core.lowering import Lower

    wrap = Lower.create_cfunc_wrapper

    def wrap_unless_numbas_own(lower):
        if not lower.fndesc.modname.startswith("numba."):
            wrap(lower)

    patch.setattr(Lower, "create_cfunc_wrapper", wrap_unless_numbas_own)
