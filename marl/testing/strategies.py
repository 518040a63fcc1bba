"""A hypothesis strategy for timelines."""

from string import ascii_lowercase

from marl.errors import SettingsError
from marl.testing.script import ID_QUIRKS, MASK_QUIRKS, SPACES, Quirk
from marl.testing.timeline import Timeline

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "timelines() needs hypothesis: pip install hypothesis", name=error.name
    ) from error

_ENDINGS = (
    "dies at {}",
    "is truncated at {}",
    "dies and is truncated at {}",
    "dies at {} unseen",
    "is truncated at {} unseen",
)
_FREE_QUIRKS = [quirk for quirk in Quirk if quirk not in (*ID_QUIRKS, *MASK_QUIRKS, Quirk.STRICT)]


def timelines(
    *,
    max_agents: int = 4,
    max_ticks: int = 10,
    sloppy: bool = True,
    masks: bool = True,
    mixed_spaces: bool = False,
) -> st.SearchStrategy[Timeline]:
    """Random births, endings, returns, waits and rewards, playable in all three env styles.

    `sloppy` adds silent removal, lingering, reused buffers, odd ids and the like. `masks` adds
    action masks. `mixed_spaces` gives some lives other spaces, so one network will not fit all.
    """
    if not 1 <= max_agents <= len(ascii_lowercase) or max_ticks < 1:
        raise SettingsError("timelines() needs max_agents from 1 to 26 and max_ticks of 1 or more")
    return _timelines(max_agents, max_ticks, sloppy, masks, mixed_spaces)


@st.composite
def _timelines(
    draw: st.DrawFn, max_agents: int, max_ticks: int, sloppy: bool, masks: bool, mixed_spaces: bool
) -> Timeline:
    def size(most: int) -> int:
        # The larger of two draws: small timelines have room for few events.
        return max(draw(st.integers(1, most)), draw(st.integers(1, most)))

    agents, limit = ascii_lowercase[: size(max_agents)], size(max_ticks)
    endings = (*_ENDINGS, "vanishes at {}") if sloppy else _ENDINGS
    clauses: list[str] = []
    living: set[str] = set()
    ended_at: dict[str, int] = {}
    can_linger: set[str] = set()

    def sometimes(odds: int) -> bool:
        return draw(st.integers(1, odds)) == odds

    for end in range(limit + 1):
        for agent in agents:
            newborn = agent not in living and ((end, agent) == (0, "a") or sometimes(2))
            lingered = sloppy and agent in can_linger and sometimes(3)
            if lingered:
                clauses.append(f"{agent} lingers until {end}")
                can_linger.remove(agent)
            if newborn:
                verb = "returns" if agent in ended_at else "is born"
                spaces = draw(st.sampled_from((None, *SPACES))) if mixed_spaces else None
                clauses.append(f"{agent} {verb} at {end}" + (f" with {spaces}" if spaces else ""))
                living.add(agent)
                can_linger.discard(agent)
            # An early end of the last life would end the episode, so it is rare.
            if end and agent in living and sometimes(3 if len(living) > 1 else 12):
                ending = draw(st.sampled_from(_ENDINGS if newborn else endings))
                clauses.append(f"{agent} {ending.format(end)}")
                living.remove(agent)
                ended_at[agent] = end
                # An id that is flagged without a break shows no sign of a second life.
                if ending in _ENDINGS and not lingered:
                    can_linger.add(agent)
            if end and (agent in living or agent in ended_at) and sometimes(6):
                clauses.append(f"{agent} gets {draw(st.integers(-400, 400)) / 4} at {end}")
        if not living:
            break
        if end == limit:
            clauses.append(
                f"the episode {draw(st.sampled_from(['ends', 'is truncated']))} at {end}"
            )
        else:
            waiting = [agent for agent in sorted(living) if sometimes(4)]
            clauses += [f"{agent} waits at {end}" for agent in waiting[: len(living) - 1]]
    if masks:
        clauses += draw(st.lists(st.sampled_from(MASK_QUIRKS), max_size=1))
    if sloppy:
        clauses += draw(st.lists(st.sampled_from(ID_QUIRKS), max_size=1))
        clauses += draw(st.lists(st.sampled_from(_FREE_QUIRKS), unique=True))
    return Timeline(", ".join(clauses))
