"""Who a learner plays next."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from math import inf
from numbers import Integral, Real
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marl.errors import SettingsError
from marl.league.equilibrium import check_equilibrium_settings, equilibrium
from marl.league.payoff import PayoffTable
from marl.settings.base import split_at_commas, suggestion

_Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Field:
    """The opponents open to one learner. Every array has one entry per name."""

    learner: str
    names: Sequence[str]
    """The opposing side's live learners, then fixed opponents, then snapshots, oldest first."""
    live: NDArray[np.bool_]
    snapshot: NDArray[np.bool_]
    main: NDArray[np.bool_]
    """A main player or its snapshot; not an exploiter or a bot."""
    own: NDArray[np.bool_]
    """The learner or its snapshot. In an asymmetric game, its counterpart on the other side."""
    win_rate: _Floats
    """The learner's recent win rate against each, shrunk to 0.5 when stale or unplayed."""
    games: _Floats
    """The decayed count of games behind `win_rate`."""
    payoff: PayoffTable
    allies: Sequence[str]
    """The snapshots of the learner's own side, oldest first."""
    symmetric: bool


class Matchmaker(ABC):
    """Subclass this to choose opponents your own way."""

    @abstractmethod
    def weights(self, field: Field) -> ArrayLike:
        """One non-negative number per name, on any scale. All zero means that nobody suits.

        Called after each update; games are drawn in proportion until the next.
        """


@dataclass(frozen=True)
class Latest(Matchmaker):
    """Plain self-play: the learner as it is now, or its counterpart on the other side."""

    def weights(self, field: Field) -> _Floats:
        return (field.live & field.own).astype(np.float64)


@dataclass(frozen=True)
class Lookahead(Latest):
    """The same player, with its weights moved further along their recent course."""


@dataclass(frozen=True)
class Fixed(Matchmaker):
    """The fixed opponents, however large the pool grows.

    Each has an equal part. Once the win rate against it passes `threshold`, that part goes over to
    self-play, wholly at a win rate of 1.
    """

    threshold: float = 0.8

    def __post_init__(self) -> None:
        _check_number("Fixed's threshold", self.threshold, at_most=1)

    def weights(self, field: Field) -> _Floats:
        fixed = ~(field.live | field.snapshot)
        unbeaten = np.clip((1 - field.win_rate) / max(1 - self.threshold, 1e-9), 0.0, 1.0)
        kept = fixed * unbeaten
        return np.asarray(kept + (fixed - kept).sum() * Latest().weights(field))


@dataclass(frozen=True)
class Uniform(Matchmaker):
    """Every snapshot and fixed opponent alike."""

    def weights(self, field: Field) -> _Floats:
        return (~field.live).astype(np.float64)


@dataclass(frozen=True)
class Recent(Matchmaker):
    """The newest `window` snapshots alike."""

    window: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.window, Integral) or self.window < 1:
            raise SettingsError(f"Recent's window must be a positive integer, not {self.window!r}")

    def weights(self, field: Field) -> _Floats:
        weights = np.zeros(len(field.names))
        weights[np.flatnonzero(field.snapshot)[-self.window :]] = 1
        return weights


@dataclass(frozen=True)
class PFSP(Matchmaker):
    """Prioritised fictitious self-play, over snapshots and fixed opponents.

    For a win rate x, "hard" weighs (1 - x) ** power, and "variance" x * (1 - x): even matches.
    """

    weighting: Literal["hard", "variance"] = "hard"
    power: float = 2.0

    def __post_init__(self) -> None:
        if self.weighting not in ("hard", "variance"):
            raise SettingsError(f"PFSP's weighting is 'hard' or 'variance', not {self.weighting!r}")
        _check_number("PFSP's power", self.power)
        if self.weighting == "variance" and self.power != PFSP.power:
            raise SettingsError("PFSP's power applies only to the weighting 'hard'")

    def weights(self, field: Field) -> _Floats:
        x = np.clip(field.win_rate, 0.0, 1.0)
        return np.where(
            field.live, 0.0, (1 - x) ** self.power if self.weighting == "hard" else x * (1 - x)
        )


# Kept beside the matchmakers, so that they stay plain values and can serve several leagues.
_solved: WeakKeyDictionary[PayoffTable, dict[object, tuple[object, _Floats]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Equilibrium(Matchmaker):
    """PSRO: the equilibrium mixture of snapshots and fixed opponents.

    It is solved anew when the pool changes. `by` and `limit` are those of `equilibrium`.
    """

    by: Literal["margin", "wins"] = "margin"
    limit: int = 64

    def __post_init__(self) -> None:
        check_equilibrium_settings(self.by, self.limit)

    def weights(self, field: Field) -> _Floats:
        pool = (tuple(field.names), tuple(field.allies))
        cache, key = _solved.setdefault(field.payoff, {}), (self.by, self.limit, field.learner)
        if key not in cache or cache[key][0] != pool:
            opponents = list(compress(field.names, ~field.live))
            rows, columns = (opponents, None) if field.symmetric else (field.allies, opponents)
            shares = equilibrium(field.payoff, rows, columns, self.by, self.limit)
            weights = np.zeros(len(field.names))
            weights[~field.live] = [shares[name] for name in opponents]
            cache[key] = pool, weights
        return cache[key][1].copy()


@dataclass(frozen=True)
class Forgotten(Matchmaker):
    """Past mains and exploiters that hold the learner's win rate below `threshold`, hard first.

    While there are none it is `Latest`, so that in a mix its share goes to self-play.
    """

    threshold: float = 0.5

    def __post_init__(self) -> None:
        _check_number("Forgotten's threshold", self.threshold, at_most=1)

    def weights(self, field: Field) -> _Floats:
        unbeaten = field.snapshot & (field.win_rate < self.threshold)
        if not unbeaten.any():
            return Latest().weights(field)
        return np.where(unbeaten, PFSP().weights(field), 0.0)


@dataclass(frozen=True)
class CurrentMains(Matchmaker):
    """The live main players, for an exploiter.

    One that holds the win rate below `threshold` is too strong to learn from. Its share goes to
    the mains' snapshots, even matches first.
    """

    threshold: float = 0.2

    def __post_init__(self) -> None:
        _check_number("CurrentMains' threshold", self.threshold, at_most=1)

    def weights(self, field: Field) -> _Floats:
        mains = field.live & field.main
        too_strong = mains & (field.win_rate < self.threshold)
        past = np.where(field.snapshot & field.main, PFSP("variance").weights(field), 0.0)
        if not past.any():
            return mains.astype(np.float64)
        return np.asarray((mains & ~too_strong) + too_strong.sum() * past / past.sum())


@dataclass(frozen=True, init=False)
class Mix(Matchmaker):
    """Several matchmakers, each with a share of the games: `Mix({Latest(): 1, PFSP(): 3})`.

    The share of a member that nobody suits goes to the others, in proportion.
    """

    shares: tuple[tuple[Matchmaker, float], ...]

    def __init__(self, shares: Mapping[Any, float] | Iterable[tuple[Matchmaker, float]]) -> None:
        try:
            pairs = shares.items() if isinstance(shares, Mapping) else shares
            members = tuple((member, share) for member, share in pairs)
        except (TypeError, ValueError):
            raise SettingsError(
                f"Mix takes {{matchmaker: share}} or (matchmaker, share) pairs, not {shares!r}"
            ) from None
        for member, share in members:
            _check_matchmaker(member)
            _check_number(f"the share of {member!r}", share)
        if not any(share for _, share in members):
            raise SettingsError("Mix needs at least one matchmaker with a share above 0")
        object.__setattr__(self, "shares", members)

    def weights(self, field: Field) -> _Floats:
        weights = np.zeros(len(field.names))
        for member, share in self.shares:
            if share:
                weights += share * _normalised_weights(member, field)
        return weights


def probabilities(matchmaker: Matchmaker, field: Field) -> _Floats:
    """The chance of each name. If nobody suits: `Latest`, else any live learner, else anyone."""
    _check_matchmaker(matchmaker)
    wanted = _normalised_weights(matchmaker, field)
    for weights in (wanted, Latest().weights(field), field.live, np.ones(len(field.names))):
        if weights.any():
            return np.asarray(weights / weights.sum())
    raise SettingsError(f"{field.learner!r} has no opponent to play")


def members_of(matchmaker: Matchmaker) -> Iterator[Matchmaker]:
    """Itself or, for a Mix, its members at any depth that have a share."""
    if not isinstance(matchmaker, Mix):
        yield matchmaker
        return
    for member, share in matchmaker.shares:
        yield from members_of(member) if share else ()


def lookahead_share(matchmaker: Matchmaker, field: Field) -> float:
    """The share of games that go to `Lookahead`. Members that nobody suits give up theirs."""
    has_lookahead = any(isinstance(member, Lookahead) for member in members_of(matchmaker))
    if not (has_lookahead and isinstance(matchmaker, Mix)):
        return float(has_lookahead)
    suited = [
        (member, share)
        for member, share in matchmaker.shares
        if share and _normalised_weights(member, field).any()
    ]
    ahead = sum(share * lookahead_share(member, field) for member, share in suited)
    return ahead and ahead / sum(share for _, share in suited)


def _normalised_weights(matchmaker: Matchmaker, field: Field) -> _Floats:
    """The matchmaker's checked weights, summing to 1 unless all are 0."""
    given, source = matchmaker.weights(field), f"{type(matchmaker).__name__}.weights()"
    wanted = f"{source} must return one number for each of the {len(field.names)} field.names"
    try:
        weights = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError):
        raise SettingsError(f"{wanted}, not {given!r:.80}") from None
    if weights.shape != (len(field.names),):
        found = f"shape {weights.shape}" if weights.ndim else repr(given)
        raise SettingsError(f"{wanted}, not {found}")
    valid = np.isfinite(weights) & (weights >= 0)
    if not valid.all():
        bad = int(valid.argmin())
        raise SettingsError(
            f"{source} gave {weights[bad]} for {field.names[bad]!r}; "
            "weights must be finite and not negative"
        )
    if not weights.any():
        return weights
    weights = weights / weights.max()  # Huge weights would overflow the sum.
    return np.asarray(weights / weights.sum())


def _check_matchmaker(value: object) -> None:
    if not isinstance(value, Matchmaker):
        raise SettingsError(f"expected an instance of Matchmaker, such as PFSP(), not {value!r}")


def _check_number(what: str, value: object, at_most: float = inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= at_most or value == inf:
        bounds = "from 0 up" if at_most == inf else f"from 0 to {at_most}"
        raise SettingsError(f"{what} must be a finite number {bounds}, not {value!r}")


# Name -> the class, and the leading arguments that the name stands for.
_NAMES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "latest": (Latest, ()),
    "lookahead": (Lookahead, ()),
    "fixed": (Fixed, ()),
    "uniform": (Uniform, ()),
    "recent": (Recent, ()),
    "pfsp": (PFSP, ("hard",)),
    "pfsp-variance": (PFSP, ("variance",)),
    "equilibrium": (Equilibrium, ()),
    "forgotten": (Forgotten, ()),
    "mains": (CurrentMains, ()),
}
_TERM = re.compile(r"(?P<name>[\w-]*)(?:\((?P<inside>.*)\))?(?::(?P<share>[^:()]+))?")


def parse_matchmaker(text: str) -> Matchmaker:
    """Read "pfsp", "recent(20)" or a mix such as "latest:0.5,pfsp:0.5". A share defaults to 1."""
    members = []
    for part in split_at_commas("".join(text.lower().split())):
        term = _TERM.fullmatch(part)
        if term is None or not (term["name"] or term["inside"]):
            raise SettingsError(
                f"cannot read the matchmaker {text!r}; write it like 'latest:0.5,recent(20):0.5'"
            )
        name, inside, share = term.groups()
        members.append((_named(name, inside) if name else parse_matchmaker(inside), share))
    if len(members) == 1 and members[0][1] is None:
        return members[0][0]
    return Mix([(member, _value(share or "1")) for member, share in members])


def format_matchmaker(matchmaker: Matchmaker) -> str | None:
    """The text that `parse_matchmaker` reads back, or None if a user's class is involved."""
    if type(matchmaker) is Mix:
        terms = []
        for member, share in matchmaker.shares:
            if (text := format_matchmaker(member)) is None:
                return None
            terms.append(f"({text}):{share}" if type(member) is Mix else f"{text}:{share}")
        return ",".join(terms)
    for name, (kind, leading) in _NAMES.items():
        settings = fields(kind)
        if type(matchmaker) is kind:
            values = tuple(getattr(matchmaker, setting.name) for setting in settings)
            if values[: len(leading)] == leading:
                arguments = ",".join(map(str, values[len(leading) :]))
                return name if matchmaker == kind(*leading) else f"{name}({arguments})"
    return None


def _named(name: str, inside: str | None) -> Matchmaker:
    if name not in _NAMES:
        hint = f"(the choices are {', '.join(_NAMES)}){suggestion(name, _NAMES)}"
        raise SettingsError(f"unknown matchmaker {name!r} {hint}")
    kind, leading = _NAMES[name]
    arguments = [_value(text) for text in inside.split(",")] if inside else []
    settings = [setting.name for setting in fields(kind)][len(leading) :]
    if len(arguments) > len(settings):
        raise SettingsError(
            f"the matchmaker {name!r} takes {' and '.join(settings) or 'nothing'}, not ({inside})"
        )
    matchmaker: Matchmaker = kind(*leading, *arguments)
    return matchmaker


def _value(text: str) -> Any:
    """A number if the text is one. Whoever receives it checks the type."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
