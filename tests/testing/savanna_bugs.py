"""Twenty slips that a user could make in savanna.py, each as an edit of its text."""

from tests.testing import savanna

BUGS = {
    "ids come from the head count": (
        "{species}_{self.counter[species]}",
        "{species}_{self.count(species)}",
    ),
    "newborns are not listed": (
        "[a for a in everyone if a not in dead]",
        "[a for a in self.agents if a not in dead]",
    ),
    "newborns are not observed": (
        "{a: self.observe(a) for a in everyone}",
        "{a: self.observe(a) for a in self.agents}",
    ),
    "newborns have no flags": (
        "terminations = {a: a in dead for a in everyone}",
        "terminations = {a: a in dead for a in self.agents}",
    ),
    "newborns of the last tick are not truncated": (
        "{a: timeout and a not in dead for a in everyone}",
        "{a: timeout and a not in dead and a not in parents for a in everyone}",
    ),
    "only the starved are terminated": (
        "{a: a in dead for a in everyone}",
        "{a: self.animals[a].energy <= 0 for a in everyone}",
    ),
    "the dead are removed from a list while it is walked": (
        "self.agents = [] if timeout else [a for a in everyone if a not in dead]",
        "self.agents = [] if timeout else everyone\n"
        "        [self.agents.remove(a) for a in self.agents if a in dead]",
    ),
    "the flags are returned in the wrong order": (
        "rewards, terminations, truncations, infos",
        "rewards, truncations, terminations, infos",
    ),
    "the time limit terminates": (
        "{a: a in dead for a in everyone}",
        "{a: a in dead or timeout for a in everyone}",
    ),
    "the dead lose their last reward": (
        "del self.animals[agent]",
        "del self.animals[agent], rewards[agent]",
    ),
    "bodies stay on the map": ("del self.animals[agent]", "pass"),
    "two wolves eat one prey": ('a.startswith("prey") and a not in dead', 'a.startswith("prey")'),
    "the child is paid for its birth": ("rewards[parent] += 0.5", "rewards[child] += 0.5"),
    "the child shares its parent's position": ("animal.position.copy()", "animal.position"),
    "the child is placed by the global generator": (
        "animal.position.copy()",
        "(animal.position + np.random.randint(2, size=2)) % SIZE",
    ),
    "the parent is a stale loop variable": ("parents[child] = parent", "parents[child] = agent"),
    "the parent is a number, not an id": (
        "parents[child] = parent",
        "parents[child] = self.agents.index(parent)",
    ),
    "spaces exist for founders only": (
        "return self.view",
        'return {f"{s}_{i}": self.view for s, n in FOUNDERS.items() for i in range(n)}[agent]',
    ),
    "reset keeps the last episode's animals": ("self.animals.clear()", "pass"),
    "the animals are a class attribute": (
        '    def __init__(self):\n        self.metadata = {"name": "savanna"}\n'
        "        self.animals = {}",
        '    animals = {}\n\n    def __init__(self):\n        self.metadata = {"name": "savanna"}',
    ),
}


def savanna_with(bug):
    """The env's class, with this bug."""
    old, new = BUGS[bug]
    with open(savanna.__file__, encoding="utf-8") as file:
        text = file.read()
    assert text.count(old) == 1, bug
    scope = {"__name__": savanna.__name__}
    exec(compile(text.replace(old, new), savanna.__file__, "exec"), scope)
    return scope["Savanna"]
