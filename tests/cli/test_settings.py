"""From flags and files to settings. Nothing here trains."""

import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

import marl
from marl import limits
from marl.cli import main
from marl.cli.commands import OPTIONS
from marl.cli.flags import flags_of
from marl.cli.sweep import SweepOptions
from marl.cli.train import LeagueOptions, read_plan, training_flags
from marl.runs.config_file import write_config
from marl.runs.run_config import RunConfig
from marl.settings.base import hints, spelled
from marl.settings.run import LeagueSettings, RunSettings

DOCS = (Path(__file__).parents[2] / "docs" / "settings.md").read_text("utf-8")
CLEAN = 'env = "my envs/café.py:Env"\nsteps = "2M"\n\n[ppo]\nlr = 3e-4\n\n[env_args]\nname = "é"\n'


def read(command, argv):
    return read_plan(command, argv)[0]


def test_flags_give_the_objects_that_python_would():
    run_config = read(
        "league",
        [
            *("x", "--algo", "dqn", "--steps", "2M", "--num_envs=1e2", "--capacity", "1_000"),
            *("--lr", "linear(1e-3,0,2M)", "--epsilon", "0.2", "--epsilon-evaluation", "0.1"),
            *("--hidden", "32", "16", "--recurrent", "gru", "--no-double", "--no-symmetric"),
            *("--info-keys", "a=2", "--teams", "r*=red", "--matchmaking", "recent(5)"),
        ],
    ).run_config
    exploration = marl.EpsilonGreedy(0.2, evaluation=0.1)
    assert run_config == RunConfig(
        env="x",
        algo=marl.DQN(lr=marl.Linear(1e-3, 0, 2_000_000), double=False, exploration=exploration),
        net=marl.Net(hidden=(32, 16), recurrent="gru", info_keys={"a": 2}),
        run=RunSettings(steps=2_000_000, num_envs=100),
        league=LeagueSettings(capacity=1000, symmetric=False),
        teams={"r*": "red"},
        matchmaking="recent(5)",
    )


def test_the_preset_spans_the_run_and_yields_to_flags():
    plan = read("train", ["x", "--preset", "regularised", "--steps", "3M", "--epochs", "5"])
    assert plan.run_config.algo == marl.PPO.regularised(3_000_000, epochs=5)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3", 3), ("-0.5", -0.5), ("true", True), ("False", False), ("[1, 2]", [1, 2])],
        *[("a=b", "a=b"), ('"3"', "3"), ("", ""), ("2024-01-01", "2024-01-01"), ("None", None)],
        ("1\nother = 2", "1\nother = 2"),
    ],
)
def test_an_env_arg_is_toml_or_else_text(text, value):
    found = read("train", ["x", "--env-arg", f"key={text}"]).run_config.env_args["key"]
    assert (found, type(found)) == (value, type(value))


def test_flags_override_the_file_even_with_default_values(cli):
    Path("c.toml").write_text(
        'env = "x"\nseed = 4\nnum-envs = 3\nfused = false\nrecurrent = "gru"\nlr = 0.5\n'
        '[env_args]\na = 1\nb = 2\n[assign]\n"*" = "all"\n'
    )
    flags = "--seed 0 --fused --recurrent none --env-arg b=3 --assign 'red*=red'"
    found = cli(f"train y --config c.toml {flags} --print-config").toml
    assert (found["env"], found["seed"], found["num_envs"], found["fused"]) == ("y", 0, 3, True)
    assert "recurrent" not in found["net"] and found["ppo"]["lr"] == 0.5
    assert found["env_args"] == {"a": 1, "b": 3}
    assert list(found["assign"].items()) == [("red*", "red"), ("*", "all")]


@pytest.mark.parametrize(
    "algo",
    [
        marl.PPO.regularised(critic="team"),
        marl.A2C(microbatch_size=8),
        marl.DQN(exploration=marl.EpsilonGreedy.ladder(0.01, 0.5, evaluation=0.1)),
    ],
)
def test_a_written_config_reads_back(tmp_path, algo):
    run_config = RunConfig(
        env="x",
        algo=algo,
        net=marl.Net(hidden=(), info_keys={"a": 2}),
        env_args={"size": [1, 2], "deep": {"a-b": True}},
        teams={"r*": "red"},
        run=RunSettings(max_ticks=7, seed=2**63),
        league=LeagueSettings(symmetric=False),
        matchmaking="latest:1,pfsp:2",
    )
    write_config(tmp_path / "c.toml", run_config)
    assert read("league", ["--config", str(tmp_path / "c.toml")]).run_config == run_config


def test_what_was_not_stored_must_be_given_again(cli):
    write_config(Path("c.toml"), RunConfig(env=object(), assign=str))
    refused = cli("train x --config c.toml")
    assert refused.status == 2 and "whose assign could not be stored" in refused.err
    assert cli("train x --config c.toml --assign '*=a' --print-config").toml["env"] == "x"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace('"2M"', "2e6").encode(),
        CLEAN.replace('"2M"', "2_000_000").encode(),
    ],
    ids=["bom", "crlf", "exponent", "underscores"],
)
def test_files_as_people_save_them(cli, data):
    Path("my été.toml").write_bytes(data)
    found = cli("train --config 'my été.toml' --print-config").toml
    assert (found["env"], found["steps"]) == ("my envs/café.py:Env", 2_000_000)
    assert (found["ppo"]["lr"], found["env_args"]) == (3e-4, {"name": "é"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed = 1\nsteps = 2M\n", "not valid TOML: Expected newline or end of document"),
        ("seed = 1\nseed = 2\n", "line 2"),
        (CLEAN.encode("utf-16").decode(errors="surrogateescape"), "save the file as UTF-8"),
        ("lr = 1\n[ppo]\nlr = 2\n", "both at the top level and in [ppo]"),
        ('seed = 1\nout = "caf\udce9"\n', "line 2 is not UTF-8"),
        ("stpes = 1\n", "did you mean 'steps'"),
        ("[net]\nhiden = [1]\n", "did you mean 'hidden'"),
        ("[ppo]\nsteps = 1\n", "move it to the top"),
        ("net = 3\n", "must be a table"),
        ("[league]\ncapacity = 3\n", "marl league"),
        ("version = 99\n", "newer"),
        pytest.param("a = " + "[" * 5000, "nested", id="deep"),
        pytest.param("#" * (limits.MAX_CONFIG_BYTES + 1), "at most", id="large"),
    ],
)
def test_a_bad_file_is_told_its_cause(cli, text, cause):
    Path("c.toml").write_bytes(text.encode(errors="surrogateescape"))
    result = cli("train x --config c.toml --print-config")
    assert (result.status, result.out) == (2, "") and cause in result.err and "c.toml" in result.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian x", "did you mean 'train'"),
        ("train x --num-env 2", "did you mean '--num-envs'"),
        ("eval x --episode 2", "did you mean '--episodes'"),
        ("train x --capacity 2", "marl league"),
        ("league x --assign a=b", "give --teams"),
        ("train x y", "does not take 'y'"),
        ("train x --algo dqn --clip 0.1", "--clip is a setting of ppo, but the algorithm is dqn"),
        ("train x --epsilon 0.1", "--algo dqn"),
        ("train x --algo a2c --preset regularised", "is for ppo"),
        ("train x --algo td3", "'ppo' or 'a2c' or 'dqn'"),
        ("train x --gamma 1.5", "at most 1"),
        ("train x --out 'runs\new'", "single quotes"),
        ("train x --steps -1", "at least 0"),
        ("train x --steps", "--steps"),
        ("train x --env-arg size", "KEY=VALUE"),
        ("train x --config absent.toml", "absent.toml: cannot read"),
        ("league x --matchmaking psfp", "'pfsp'"),
        ("train", "name an env"),
        ("train churn/skirmsh-v0", "churn/skirmish-v0"),
        ("train BIDS --env-arg prise=1", "prize"),
        ("resume x --device tpu", "device must be"),
        ("eval", "needs a run's folder"),
    ],
)
def test_a_usage_error_exits_2_and_makes_no_folder(cli, line, cause):
    result = cli(line)
    assert result.status == 2 and cause in result.err and "Traceback" not in result.err
    assert not list(Path().iterdir())


def test_help_and_refusals_import_nothing_heavy():
    program = """
import sys
from marl.cli import main
lines = ["--help", "--version", "train --help", "league --help", "eval --help", "train x --lr -1"]
assert [main(line.split()) for line in lines] == [0, 0, 0, 0, 0, 2]
assert not {"torch", "numpy", "numba"} & sys.modules.keys()
assert main(["league", "x", "--matchmaking", "nobody"]) == main(["train", "no/such-v0"]) == 2
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"marl {marl.__version__}" in done.stdout and "Passes over each batch." in done.stdout


def test_every_plain_setting_has_a_flag():
    kinds = (marl.PPO, marl.A2C, marl.DQN, marl.Net, RunSettings, LeagueSettings)
    flags = {name for group in training_flags(league=True).values() for name in group}
    fields = {name for kind in kinds for name in hints(kind)}
    assert fields - flags == {"encoder", "network", "extra_loss", "exploration"}


def test_the_manual_lists_each_setting_with_its_default():
    rows = re.findall(r"(?m)^\| `(--[\w-]+)` \| (.*?) \|", DOCS.partition("## Every setting")[2])
    groups = [group for title, group in training_flags(league=True).items() if title]
    assert rows == [(spelled(f.name), f.default or "none") for g in groups for f in g.values()]


def test_the_manual_has_each_command_and_limit():
    for command, kind in (OPTIONS | {"league": LeagueOptions, "sweep": SweepOptions}).items():
        assert f"marl {command}" in DOCS
        for flag in flags_of(kind).values():
            assert flag.positional or spelled(flag.name) in DOCS or f"--no-{flag.name}" in DOCS
    for name, value in vars(limits).items():
        assert not name.startswith("MAX_") or f"| `{name}` | {value:,} |" in DOCS


def test_a_printed_config_is_utf_8_in_any_locale(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["train", "café", "--print-config"]) == 0
    assert 'env = "café"'.encode() in stream.buffer.getvalue()


def test_the_manuals_examples_resolve(cli):
    Path("c.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", DOCS)[1])
    assert cli("league --config c.toml --print-config").toml["league"]["capacity"] == 4
    for line in re.search(r"(?s)```sh\n(.*?)```", DOCS)[1].splitlines():
        assert cli(f"{line.removeprefix('marl ')} --print-config").toml["env"] == line.split()[2]


@pytest.mark.parametrize(
    ("typed", "items"),
    [
        *((typed, ("a", "b")) for typed in (["a", "b"], ["a,b"], ["[a, b]"], ["[a,", "b]"])),
        *(([text], (text,)) for text in ("hp[0]", "[ab]_[01]", "at[1,2]", "a,folder")),
    ],
)
def test_only_a_lists_own_brackets_and_commas_are_dropped(cli, typed, items):
    Path("a,folder").mkdir()
    assert read("train", ["x", "--log-infos", *typed]).run_config.run.log_infos == items


def test_an_env_arg_has_no_comment():
    assert read("train", ["x", "--env-arg", "key=3#a"]).run_config.env_args == {"key": "3#a"}
