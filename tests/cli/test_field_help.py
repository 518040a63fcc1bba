"""A flag's help comes from its field, in a user's file as in ours."""

import dataclasses

import marl
from marl.cli.flags import flags_of


def helps(kind):
    return {name: flag.help for name, flag in flags_of(kind).items()}


def test_a_subclass_keeps_the_help_of_its_base_and_may_document_in_any_way():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(marl.PPO):
        """A variant.

        Attributes:
            listed: In the class's docstring.
        """

        under: float = 1.0
        """Under the field,
        on two lines."""
        listed: int = 2
        bare: int = 3
        epochs: int = 7

    own = {"under": "Under the field, on two lines.", "listed": "In the class's docstring."}
    assert helps(marl.PPO)["epochs"]
    assert helps(Mine) == helps(marl.PPO) | own | {"bare": ""}


def test_a_class_without_source_still_has_flags():
    made = dataclasses.make_dataclass("Made", [("size", int, 1)], kw_only=True)
    assert helps(made) == {"size": ""}
    made.__module__ = "builtins"
    assert helps(dataclasses.dataclass(type("Child", (made,), {}))) == {"size": ""}
