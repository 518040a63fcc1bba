"""A timeline's text, parsed into lives."""

import difflib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

from marl.errors import SettingsError

MAX_TICK = 100_000


class Quirk(StrEnum):
    """Clauses that set how the env talks. None of them changes who lives when."""

    MASKS_IN_OBSERVATIONS = "masks are in observations"
    MASKS_IN_INFOS = "masks are in infos"
    REUSED_BUFFERS = "buffers are reused"
    INT_IDS = "ids are ints"
    TUPLE_IDS = "ids are tuples"
    NUMPY_IDS = "ids are numpy strings"
    MIXED_IDS = "ids are mixed"
    EXTRA_KEYS = "there are extra keys"
    SHUFFLED_KEYS = "keys are shuffled"
    NO_ZERO_REWARDS = "zero rewards are omitted"
    NO_INFOS = "infos are omitted"
    LOOSE_TYPES = "types are loose"
    NO_POSSIBLE_AGENTS = "possible_agents is missing"
    STRICT = "the env is strict"


ID_QUIRKS = (Quirk.INT_IDS, Quirk.TUPLE_IDS, Quirk.NUMPY_IDS, Quirk.MIXED_IDS)
MASK_QUIRKS = (Quirk.MASKS_IN_OBSERVATIONS, Quirk.MASKS_IN_INFOS)
SPACES = ("other spaces", "changing spaces", "shifted actions", "continuous actions")


@dataclass
class Life:
    agent: str
    born: int
    spaces: str | None = None
    ended: int = MAX_TICK + 1
    how: str = ""
    """One of "terminated", "truncated", "both" and "vanished"."""
    seen: bool = True
    """Whether the ending comes with a final observation."""
    ends_with_episode: bool = False
    lingers_until: int = 0
    waits: set[int] = field(default_factory=set)

    @property
    def terminated(self) -> bool:
        return self.how in ("terminated", "both")

    def acts(self, tick: int) -> bool:
        return self.born <= tick < self.ended and tick not in self.waits


@dataclass
class Script:
    agents: list[str] = field(default_factory=list)
    lives: list[Life] = field(default_factory=list)
    """In order of birth. A life is known by its index here."""
    end: int = 0
    quirks: set[Quirk] = field(default_factory=set)
    usual_reward: float | None = None
    rewards: dict[tuple[str, int], float] = field(default_factory=dict)
    mishaps: dict[tuple[str, int], str] = field(default_factory=dict)
    """(agent, tick) -> words such as "sees nan"."""
    raises_at: int | None = None

    def reward(self, life: int, tick: int) -> float:
        """What a life is paid in a tick from its birth to its end."""
        record = self.lives[life]
        if (record.agent, tick) in self.rewards:
            return self.rewards[record.agent, tick]
        if tick == record.born or (tick == record.ended and record.how == "vanished"):
            return 0.0
        # Differs by life and tick, so that a reward in the wrong row shows. Exact in float32.
        return tick + life / 8 if self.usual_reward is None else self.usual_reward


_WHO = r"(?P<who>\w+(?: and \w+)*?)"
_AT = r"at (?:tick )?(?P<tick>\d{1,9})"
_VALUE = r"(?P<value>[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf))"
_WITH = rf"(?: with (?P<spaces>{'|'.join(SPACES)}))?"
_UNSEEN = r"(?P<unseen> unseen)?"
_IS = "(?:is|are)"

# What a clause means -> its pattern, and an example for error messages.
_GRAMMAR = {
    "episode": (rf"(?:the )?episode (?P<verb>ends|is truncated) {_AT}", "the episode ends at 9"),
    "raises": (rf"(?:the )?env raises {_AT}", "the env raises at 2"),
    "usual reward": (rf"rewards are {_VALUE}", "rewards are 1"),
    "starts": (rf"{_WHO} starts?{_WITH}", "a starts"),
    "born": (rf"{_WHO} {_IS} born {_AT}{_WITH}", "a is born at 2"),
    "returns": (rf"{_WHO} returns? {_AT}{_WITH}", "a returns at 5"),
    "both": (rf"{_WHO} dies? and {_IS} truncated {_AT}{_UNSEEN}", "a dies and is truncated at 3"),
    "terminated": (rf"{_WHO} (?:dies?|{_IS} terminated) {_AT}{_UNSEEN}", "a dies at 3"),
    "truncated": (rf"{_WHO} {_IS} truncated {_AT}{_UNSEEN}", "a is truncated at 3"),
    "vanished": (rf"{_WHO} vanish(?:es)? {_AT}", "a vanishes at 3"),
    "lingers": (rf"{_WHO} lingers? until (?P<tick>\d{{1,9}})", "a lingers until 5"),
    "waits": (
        rf"{_WHO} waits? (?:at|from) (?P<tick>\d{{1,9}})(?: to (?P<last>\d{{1,9}}))?",
        "a waits from 2 to 4",
    ),
    "gets": (rf"{_WHO} gets? {_VALUE} {_AT}", "a gets 1.5 at 2"),
    "mishap": (
        rf"{_WHO} (?P<what>sees nan|sees a wrong shape|gets a vector|has an empty mask) {_AT}",
        "a has an empty mask at 2",
    ),
}
_ENDINGS = ("terminated", "truncated", "both", "vanished")


@dataclass
class _Clause:
    text: str
    meaning: str
    parts: dict[str, str | None]
    tick: int
    last: int

    def error(self, reason: str) -> SettingsError:
        return SettingsError(f"in the timeline, {self.text!r} is impossible: {reason}")


def split_clauses(text: str) -> list[str]:
    pieces = re.split(r"[,;\n]", re.sub(r"#.*", "", text))
    return [clause for piece in pieces if (clause := " ".join(piece.split()).rstrip("."))]


def parse(texts: list[str]) -> Script:
    """Raises SettingsError, quoting the clause, for one that is unreadable or cannot happen."""
    script = Script(quirks={quirk for quirk in Quirk if quirk in texts})
    for rivals in (ID_QUIRKS, MASK_QUIRKS):
        if len(chosen := [str(quirk) for quirk in rivals if quirk in script.quirks]) > 1:
            raise SettingsError(f"a timeline can have only one of {chosen}")
    clauses = [_read(text) for text in texts if text not in script.quirks]
    by_agent: dict[str, list[_Clause]] = defaultdict(list)
    for clause in clauses:
        for agent in (clause.parts.get("who") or "").split(" and "):
            if agent:
                by_agent[agent].append(clause)
        if clause.meaning == "raises":
            script.raises_at = clause.tick
        elif clause.meaning == "usual reward":
            script.usual_reward = float(str(clause.parts["value"]))
    script.agents = list(by_agent)
    lives = [life for agent, own in by_agent.items() for life in _lives(agent, own)]
    script.lives = sorted(lives, key=lambda life: life.born)
    if not any(life.born == 0 < life.ended for life in lives):
        raise SettingsError("the timeline has no agent at tick 0; add a clause such as 'a starts'")
    _end_episode(script, clauses)
    for agent, own in by_agent.items():
        for clause in own:
            _add_detail(script, agent, clause)
    return script


def _read(text: str) -> _Clause:
    for meaning, (pattern, _) in _GRAMMAR.items():
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            parts = {
                key: part.lower() if part and key != "who" else part
                for key, part in match.groupdict().items()
            }
            tick = int(parts.get("tick") or 0)
            clause = _Clause(text, meaning, parts, tick, int(parts.get("last") or tick))
            if not tick <= clause.last <= MAX_TICK:
                raise clause.error(f"ticks must ascend and be at most {MAX_TICK:,}")
            if tick == 0 and meaning in (*_ENDINGS, "episode", "gets"):
                raise clause.error("tick 0 is the reset, which has no rewards or endings")
            return clause
    examples = [example for _, example in _GRAMMAR.values()] + [str(quirk) for quirk in Quirk]
    closest = difflib.get_close_matches(text, examples, n=3, cutoff=0)
    raise SettingsError(
        f"cannot read {text!r} in the timeline; the closest known forms are "
        + ", ".join(map(repr, closest))
    )


def _lives(agent: str, clauses: list[_Clause]) -> list[Life]:
    births = ("starts", "born", "returns")
    events = [clause for clause in clauses if clause.meaning in births + _ENDINGS]
    events.sort(key=lambda clause: (clause.tick, clause.meaning in _ENDINGS))
    lives = [] if events and events[0].meaning in births else [Life(agent, 0)]
    for clause in events:
        if clause.meaning in _ENDINGS:
            life = lives[-1]
            if life.how:
                raise clause.error(f"{agent} already ended at {life.ended}")
            life.ended, life.how = clause.tick, clause.meaning
            life.seen = clause.meaning != "vanished" and not clause.parts["unseen"]
            if life.how == "vanished" and life.born == life.ended:
                raise clause.error(f"{agent} would never have been there")
        elif lives and lives[-1].ended >= clause.tick:
            raise clause.error(f"{agent} must end in an earlier tick first")
        elif not lives and clause.meaning == "returns":
            raise clause.error(f"{agent} has not ended in an earlier tick")
        else:
            lives.append(Life(agent, clause.tick, clause.parts["spaces"]))
    return lives


def _end_episode(script: Script, clauses: list[_Clause]) -> None:
    endings = [clause for clause in clauses if clause.meaning == "episode"]
    if len(endings) > 1:
        raise endings[1].error("the episode has an end already")
    script.end = endings[0].tick if endings else max(1, *(clause.last for clause in clauses)) + 2
    empty_at = 0
    for life in script.lives:
        if life.born <= empty_at:
            empty_at = max(empty_at, life.ended)
    reason = f"the episode is over at {min(script.end, empty_at)}"
    if empty_at < script.end:
        script.end = empty_at
        reason += ", when nobody is left; add an agent that stays, such as 'z starts'"
    for clause in clauses:
        if clause.last > script.end and clause.meaning != "lingers":
            raise clause.error(reason)
    how = "terminated" if endings and endings[0].parts["verb"] == "ends" else "truncated"
    for life in script.lives:
        if not life.how:
            life.ended, life.how, life.ends_with_episode = script.end, how, True


def _add_detail(script: Script, agent: str, clause: _Clause) -> None:
    lives = [life for life in script.lives if life.agent == agent]
    if clause.meaning == "gets":
        script.rewards[agent, clause.tick] = float(str(clause.parts["value"]))
    elif clause.meaning == "lingers":
        earlier = [life for life in lives if life.born < clause.tick]
        if not earlier or earlier[-1].ended >= clause.tick or earlier[-1].how == "vanished":
            raise clause.error(f"{agent} must die or be truncated before {clause.tick}")
        earlier[-1].lingers_until = clause.tick
    elif clause.meaning in ("waits", "mishap"):
        alive = [life for life in lives if life.born <= clause.tick <= clause.last < life.ended]
        if not alive:
            raise clause.error(f"{agent} is not alive then")
        if clause.meaning == "waits":
            alive[0].waits.update(range(clause.tick, clause.last + 1))
            return
        what = script.mishaps[agent, clause.tick] = str(clause.parts["what"])
        if what == "has an empty mask" and script.quirks.isdisjoint(MASK_QUIRKS):
            raise clause.error(f"there are no masks; add '{Quirk.MASKS_IN_INFOS}'")
        if what == "gets a vector" and clause.tick == 0:
            raise clause.error("tick 0 is the reset, which has no rewards")
