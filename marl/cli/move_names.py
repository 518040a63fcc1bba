"""The legal moves as a person reads and types them."""

import re
from collections import Counter
from collections.abc import Mapping

from marl.settings.base import suggestion

_QUIT = ("q", "quit", "exit")
_NUMBER = re.compile(r"[+-]?\d{1,9}")
_NUMBER_IN_NAME = re.compile(r"-?(?<![\w#])\d{1,9}\b")
_SPARE = re.compile(r"(?<!\d)\s|\s(?!\d)|[!?.]+$")
"""What a person may leave out or add. A space between two digits tells moves apart."""
_MOST_LISTED = 100


def ask_for_move(names: Mapping[int, str]) -> int | None:
    """One of these moves, or None if the person leaves."""
    uses = Counter(names.values())
    moves = {
        name if name and uses[name] == 1 else f"{name}#{move}": move for move, name in names.items()
    }
    print(_listed(moves, _MOST_LISTED))
    while True:
        try:
            # A file of moves that is piped in may begin with a byte order mark.
            typed = input("Your move: ").removeprefix("\ufeff").strip()
        except EOFError:
            print()
            return None
        except UnicodeDecodeError:
            typed = "\ufffd"
        if (move := _typed_move(typed, moves)) is not None:
            if typed not in moves:
                print(f"You play {names[move] or move}.")
            return move
        if typed.lower() in _QUIT:
            return None
        if typed in ("", "?"):
            print(_listed(moves, len(moves)))
        else:
            hint = suggestion(typed[:100], moves) or "."
            print(f"{typed[:40]!r} is not a legal move{hint} Type ? for the list, or q to stop.")


def _listed(moves: Mapping[str, int], most: int) -> str:
    numbered = all(name == str(move) for name, move in moves.items())
    between = " " if numbered else " | " if any(", " in name for name in moves) else ", "
    more = f" and {len(moves) - most:,} more, which ? lists" if len(moves) > most else ""
    return f"Legal moves: {between.join([*moves][:most])}{more}"


def _typed_move(typed: str, moves: Mapping[str, int]) -> int | None:
    """By its name, in any case and spacing that leave no doubt, or else by its number."""
    if typed in moves:
        return moves[typed]
    alike = [name for name in moves if _plain(name) == _plain(typed) != ""]
    if len(alike) == 1:
        return moves[alike[0]]
    if not _NUMBER.fullmatch(digits := typed.removeprefix("#")):
        return None
    if digits == typed:
        by_number = _numbers_in(moves)
        if int(typed) in by_number:
            return by_number[int(typed)]
        # Where names number the moves otherwise, a wrong name must not pass for another move.
        is_scheme = len(by_number) > 1 or any(map(_NUMBER.fullmatch, moves))
        if is_scheme and any(number != move for number, move in by_number.items()):
            return None
    return int(digits) if int(digits) in moves.values() else None


def _numbers_in(moves: Mapping[str, int]) -> dict[int, int]:
    """The moves whose names have one number, as "take 2" has, unless two have the same."""
    found = ((_NUMBER_IN_NAME.findall(name), move) for name, move in moves.items())
    single = [(int(numbers[0]), move) for numbers, move in found if len(numbers) == 1]
    return dict(single) if len(dict(single)) == len(single) else {}


def _plain(name: str) -> str:
    return _SPARE.sub("", " ".join(name.casefold().split()))
