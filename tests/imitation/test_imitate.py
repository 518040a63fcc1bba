"""marl.imitate."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.data.archive import read_archive, write_archive
from marl.imitation.cloner import Cloner
from marl.imitation.data_set import by_policy, hold_out, read_folder
from marl.imitation.settings import ImitationSettings
from marl.imitation.windows import Windows
from tests.imitation.envs import ACTIONS, SEEN, Signs, first, largest, smallest

pytestmark = pytest.mark.filterwarnings("ignore::marl.evaluation.referee.ResultWarning")
QUICK = {"steps": 6000, "batch_size": 32, "lr": 0.01}
NET = marl.Net(hidden=(16,))


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    marl.record(Signs, largest, against=smallest, episodes=50, out=folder)
    return folder


@pytest.fixture(scope="module")
def clone(games, tmp_path_factory):
    return marl.imitate(games, net=NET, out=tmp_path_factory.mktemp("runs") / "clone", **QUICK)


def agreement(run, name="main"):
    return run.metrics[-1][f"policy/{name}/agreement"]


def share_like(bot, policy):
    """On observations that no game had."""
    seen = np.random.default_rng(5).uniform(-1, 1, (200, 3)).astype(np.float32)
    return np.mean([1 + policy.probabilities(obs).argmax() == bot(obs, {}) for obs in seen])


def test_it_imitates_the_player_and_not_its_opponent(clone):
    assert share_like(largest, clone.policies["main"]) > 0.9 < agreement(clone)
    last = clone.metrics[-1]
    assert last["policy/main/decisions"] + last["policy/main/held_out_decisions"] == 50 * 10
    assert clone.evaluate(episodes=2).episode_return == {"main": 11}


@pytest.mark.parametrize("player", ["smallest", "(smallest)"])
def test_the_opponent_may_be_chosen(games, player):
    (lives,) = by_policy(read_folder(games), [player], None).values()
    assert {each.file.kinds[0].player[life] for each in lives for life in each.lives} == {
        "(smallest)"
    }


def test_players_of_other_sides_get_a_policy_each_and_a_mix_is_named(tmp_path):
    marl.record(Signs, {"red": largest, "blue": smallest}, episodes=60, out=tmp_path / "games")
    run = marl.imitate(tmp_path / "games", net=NET, out=tmp_path / "run", **QUICK)
    assert share_like(largest, run.policies["red"]) > 0.85
    assert share_like(smallest, run.policies["blue"]) > 0.85
    assert [*by_policy(read_folder(tmp_path / "games"), ["blue_*"], None)] == ["blue"]
    with pytest.warns(UserWarning, match=r"'one' imitates a mix of \['blue', 'red'\]"):
        by_policy(read_folder(tmp_path / "games"), [], {"*": "one"})
    with pytest.raises(marl.SettingsError, match="no player or agent 'blu'; did you mean 'blue'"):
        marl.imitate(tmp_path / "games", player="blu", out=tmp_path / "other")


def test_noise_gets_no_credit_and_the_weights_of_the_best_test_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("marl.imitation.cloner._PATIENCE", 50)
    marl.record(Signs, "random", episodes=20, out=tmp_path / "games")
    options = {"batch_size": 32, "lr": 0.02, "held_out": 0.5}
    run = marl.imitate(tmp_path / "games", out=tmp_path / "run", **options)
    *tests, last = run.metrics
    assert last["steps"] < 20_000 and agreement(run) < 0.5
    assert tests[-1]["policy/main/policy_loss"] < 0.9 < tests[-1]["policy/main/held_out_loss"]
    (lives,) = by_policy(read_folder(tmp_path / "games"), [], None).values()
    cloner = Cloner("main", run.policies["main"], ImitationSettings(), *hold_out(lives, 0.5, 0))
    kept = last["policy/main/held_out_loss"]
    assert cloner._test()["held_out_loss"] == pytest.approx(kept)
    assert kept < tests[-1]["policy/main/held_out_loss"] - 0.1


def test_held_out_games_are_whole_and_repeats_stay_together(tmp_path):
    for _ in range(2):
        marl.record(Signs, largest, episodes=10, seed=0, out=tmp_path)
    (lives,) = by_policy(read_folder(tmp_path), [], None).values()
    policy = marl.Policy(SEEN, ACTIONS["discrete"])
    fitted, held = (
        [obs.tobytes() for window in Windows(side, policy, 2**30)() for obs in window["obs"]]
        for side in hold_out(lives, 0.2, seed=0)
    )
    assert (len(fitted), len(held)) == (160, 40) and {*fitted}.isdisjoint(held)


@pytest.mark.parametrize("action", ["discrete", "dict"])
def test_a_network_gets_the_very_inputs_that_it_had_when_it_played(tmp_path, action):
    extras = {"previous_action": True, "previous_reward": True, "agent_id": True}
    net = marl.Net(hidden=(8,), recurrent="lstm", frames=3, info_keys={"hint": 1}, **extras)
    policy = marl.Policy(SEEN, ACTIONS[action], net)
    with torch.no_grad():
        policy.network.actor.linears[-1].weight *= 100
    marl.record(
        Signs,
        policy,
        env_args={"action": action, "ticks": 9},
        episodes=6,
        greedy=True,
        out=tmp_path,
    )
    (lives,) = by_policy(read_folder(tmp_path), [], None).values()
    cloner = Cloner("main", policy, ImitationSettings(sequence_length=2), lives, lives)
    (window,) = cloner._held_out()
    assert len(np.unique(window["action"], axis=0)) > 1
    for rows, outputs in cloner._unrolled(window):
        chosen = policy.distribution(rows, outputs).mode().reshape(rows["action"].shape)
        assert chosen == pytest.approx(rows["action"], abs=1e-4)


def test_a_memory_is_learned_across_sequences(tmp_path):
    def make(agent, rng):
        seen = []
        return lambda obs, info: seen.append(obs[0]) or 1 + int(seen[max(len(seen) - 2, 0)] > 0)

    marl.record(Signs, marl.Scripted.per_life(make), episodes=60, out=tmp_path / "games")
    shares = [
        agreement(
            marl.imitate(tmp_path / "games", net=net, out=tmp_path / name, held_out=0.2, **QUICK)
        )
        for name, net in {
            "gru": marl.Net(recurrent="gru", memory_size=16, hidden=()),
            "flat": NET,
        }.items()
    ]
    assert shares[0] > 0.9 > 0.8 > shares[1]


def test_real_and_composite_actions(tmp_path):
    def bot(obs, info):  # The env gets no more than 2.
        return {"pick": int(obs[0] > 0), "push": np.array([3 * obs[1]], np.float32)}

    marl.record(Signs, bot, env_args={"action": "dict"}, episodes=60, out=tmp_path / "games")
    run = marl.imitate(tmp_path / "games", net=NET, out=tmp_path / "run", **QUICK)
    player = marl.Player(run, greedy=True, env=Signs("dict"))
    for obs, pick, push in (([0.5, 0.3, 0], 1, 0.9), ([-0.5, -0.9, 0], 0, -2)):
        action = player.act({"red_0": np.array(obs, np.float32)})["red_0"]
        assert action["pick"] == pick and action["push"] == pytest.approx([push], abs=0.25)
    assert agreement(run) > 0.7


def test_a_clone_aims_at_the_entities_of_a_real_game(tmp_path):
    games = tmp_path / "games"
    marl.record("churn/frontier-v0", "rusher", episodes=4, max_ticks=30, out=games)
    with pytest.warns(UserWarning, match="needs Net\\(targets=") as advice:
        pooled = marl.imitate(games, out=tmp_path / "pooled", **QUICK)
    run = marl.imitate(games, net=marl.Net(targets={1: "entities"}), out=tmp_path / "run", **QUICK)
    assert len(advice) == 1 and agreement(run) > max(agreement(pooled), 0.8)
    assert run.evaluate(episodes=2).lives[0]["died"] <= 30


class Listed(Signs):
    """Each sees a list of what it would in Signs, and that negated."""

    def __init__(self, sizes=(2, 4), items=1, mask=None):
        super().__init__()
        self.items, self.mask = items, mask
        self.action = self.late = spaces.MultiDiscrete(sizes) if sizes else spaces.Discrete(4)

    def observation_space(self, agent):
        return spaces.Sequence(SEEN, stack=True)

    def news(self, agents):
        obs = {a: np.array([x, -x][: self.items]) for a, x in super().news(agents)[0].items()}
        return obs, {agent: {"action_mask": self.mask} if self.mask else {} for agent in obs}


@pytest.mark.parametrize("verbs", [False, True])
def test_a_clone_that_cannot_name_nobody_does_not_claim_to_agree(tmp_path, verbs):
    def bot(obs, info):
        place = 3 if obs[0, 0] > 0.5 else int(obs[:, 0].argmax())
        return (1, place) if verbs else place

    given = {"sizes": (2, 4) if verbs else None, "items": 2}
    marl.record(Listed, bot, env_args=given, episodes=40, out=tmp_path / "games")
    net = marl.Net(hidden=(16,), targets={1: "obs"} if verbs else "obs")
    with pytest.warns(UserWarning, match="target is an empty place"):
        run = marl.imitate(tmp_path / "games", net=net, held_out=0.5, out=tmp_path / "run", **QUICK)
    assert agreement(run) == pytest.approx(0.75, abs=0.1)


def test_recording_names_the_part_that_a_mask_forbids(tmp_path):
    given = {"mask": ([1, 1], [0, 1, 1, 0])}
    with pytest.warns(UserWarning, match="forbids option 0 of the part '1', with option 1 of '0'"):
        marl.record(Listed, lambda obs, info: (1, 0), env_args=given, episodes=2, out=tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        marl.record(Listed, lambda obs, info: (1, 2), env_args=given, episodes=2, out=tmp_path)
    assert not [each for each in caught if "forbids" in str(each.message)]


@pytest.mark.filterwarnings("error:.*empty place")
def test_a_verb_whose_target_is_an_empty_place_is_learned(tmp_path):
    def bot(obs, info):
        return (1, 0) if obs[0, 0] > 0 else (0, 3)

    marl.record(Listed, bot, episodes=40, out=tmp_path / "games")
    net = marl.Net(hidden=(16,), targets={1: "obs"})
    run = marl.imitate(tmp_path / "games", net=net, out=tmp_path / "run", **QUICK)
    assert agreement(run) > 0.9 and run.metrics[-1]["policy/main/held_out_loss"] < 0.3


@pytest.mark.parametrize(("ends", "value"), [(True, 1.25), (False, 2)])
def test_the_critic_stops_at_a_death_and_goes_on_after_a_truncation(tmp_path, ends, value):
    """Lives of two decisions and one: (1.5 + 1) / 2, less for red_1; or 1 / (1 - 0.5)."""
    games = tmp_path / "games"
    marl.record(
        Signs, {"red": first, "blue": first}, env_args={"ticks": 2, "ends": ends}, out=games
    )
    run = marl.imitate(games, player="blue", net=NET, gamma=0.5, out=tmp_path / "run", **QUICK)
    policy = run.policies["blue"]
    centre, spread = policy.value_normaliser.units()
    seen = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
    assert centre + spread * policy.values({"obs": seen}).mean().item() == pytest.approx(
        value, abs=0.1
    )


def test_the_critic_learns_which_states_pay(tmp_path):
    games = tmp_path / "games"
    marl.record(Signs, first, env_args={"ticks": 2}, episodes=40, out=games)
    net = marl.Net(hidden=(16,), previous_action=True)
    run = marl.imitate(games, player="blue_0", net=net, out=tmp_path / "run", **QUICK)
    assert run.metrics[-1]["policy/blue/explained_variance"] > 0.9


def test_streaming_holds_a_few_files_and_gives_every_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr("marl.imitation.game_writer._ROWS_PER_FILE", 50)
    marl.record(Signs, largest, episodes=60, out=tmp_path / "games")
    (lives,) = by_policy(read_folder(tmp_path / "games"), [], None).values()
    policy = marl.Policy(SEEN, ACTIONS["discrete"])
    (whole,) = Windows(lives, policy, 2**30)()
    windows = list(Windows(lives, policy, 40_000)(np.random.default_rng(0)))
    assert max(map(len, windows)) < len(whole) / 2
    rows = [obs.tobytes() for window in windows for obs in window["obs"]]
    assert sorted(rows) == sorted(obs.tobytes() for obs in whole["obs"])
    monkeypatch.setattr("marl.imitation.windows._bytes_in_memory", lambda *_: 2**16)
    run = marl.imitate(tmp_path / "games", net=NET, memory=1, out=tmp_path / "run", **QUICK)
    assert share_like(largest, run.policies["main"]) > 0.9


@pytest.mark.filterwarnings("ignore:start_from.*(starts from|not used so far)")
@pytest.mark.parametrize("kind", [marl.Trainer, marl.League])
def test_a_run_starts_from_every_kind_of_the_clone_with_its_net(kind, tmp_path):
    options = {"env_args": {"other_late": True}}
    marl.record(Signs, "random", episodes=4, out=tmp_path / "games", **options)
    run = marl.imitate(tmp_path / "games", net=NET, steps=100, out=tmp_path / "run")
    cloned = {policy.spaces: policy for policy in run.policies.values()}
    algo = marl.PPO(lr=0.0, batch_size=32)
    with kind(Signs, algo, start_from=run.path, num_envs=2, **options) as trainer:
        trainer.train(32)
    assert {policy.spaces for policy in trainer.policies.values()} == {*cloned} and len(cloned) == 2
    for policy in trainer.policies.values():
        own, theirs = (each.network.actor.parameters() for each in (policy, cloned[policy.spaces]))
        assert policy.net == NET and all(map(torch.equal, own, theirs))


def test_a_clone_is_not_resumed(clone):
    with pytest.raises(marl.SettingsError, match="give it as --start-from"):
        marl.Trainer.resume(clone.path)


def changed_copy(games, folder, change):
    path = shutil.copy(min(games.iterdir()), folder)
    change(tree := read_archive(folder / path))
    write_archive(folder / path, tree)
    return path


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("obs", np.nan, "the observation holds NaN"),
        ("reward", np.inf, "the reward holds NaN or infinity"),
        ("action", 3, "the action is outside its space"),
    ],
)
def test_a_bad_row_is_named(games, tmp_path, column, value, problem):
    path = changed_copy(
        games, tmp_path, lambda tree: tree["rows"]["0"][column].__setitem__(6, value)
    )
    with pytest.raises(marl.StorageError, match=problem) as caught:
        marl.imitate(tmp_path, out=tmp_path / "run", **QUICK)
    assert f"{path}, row 6 (decision 1 of agent 'blue_0'" in str(caught.value)
    assert not (tmp_path / "run").exists()


def test_illegal_actions_are_named_and_may_be_passed_over(tmp_path):
    named = (
        r"safetensors, row \d+ \(decision 1 of agent 'blue_0', played by 'first'\): its action mask"
        " forbids the action 1"
    )
    with pytest.warns(UserWarning, match=named):
        marl.record(Signs, first, env_args={"forbid": 1}, episodes=10, out=tmp_path / "games")
    with pytest.raises(marl.StorageError, match=named):
        marl.imitate(tmp_path / "games", out=tmp_path / "run", **QUICK)
    run = marl.imitate(tmp_path / "games", skip_illegal=True, out=tmp_path / "run", **QUICK)
    assert run.metrics[-1]["policy/main/illegal"] == pytest.approx(0.1)
    assert agreement(run) == 1 and run.metrics[-1]["policy/main/held_out_loss"] < 0.1


@pytest.mark.parametrize(
    "change",
    [
        lambda tree: tree.clear(),
        lambda tree: tree["kinds"][0]["decisions"].__setitem__(0, 9),
        lambda tree: tree["kinds"][0]["game"].__setitem__(0, 999),
        lambda tree: tree["kinds"][0]["spaces"][0].update(shape=[4]),
        lambda tree: tree["rows"]["0"].update(mask_width=2),
    ],
)
def test_a_malformed_file_is_named(games, tmp_path, change):
    path = changed_copy(games, tmp_path, change)
    with pytest.raises(marl.StorageError, match="is damaged") as caught:
        marl.imitate(tmp_path, out=tmp_path / "run", **QUICK)
    assert str(path) in str(caught.value)


def test_damage_and_the_games_of_another_env_are_named(games, tmp_path):
    marl.record(Signs, "random", env_args={"action": "box"}, episodes=2, out=tmp_path / "games")
    (path,) = (tmp_path / "games").iterdir()
    with pytest.raises(marl.StorageError, match=f"env Signs has .*Discrete.*{path.name}"):
        marl.imitate(path.parent, env=Signs, env_args={"action": "discrete"}, out=tmp_path / "run")
    other = shutil.copy(min(games.iterdir()), path.parent)
    with pytest.raises(marl.StorageError, match=f"{path.name} has .*, but {other}"):
        marl.imitate(path.parent, out=tmp_path / "run")
    (path.parent / other).unlink()
    data = bytearray(path.read_bytes())
    data[data.index(read_archive(path)["rows"]["0"]["obs"].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(marl.StorageError, match=f"{path.name} is damaged: its checksum"):
        marl.imitate(path.parent, out=tmp_path / "run")


def test_games_from_elsewhere_run_no_code_and_get_no_signature(tmp_path, become_another_user):
    script, mark = tmp_path / "their_env.py", tmp_path / "mark"
    script.write_text("from tests.imitation.envs import Signs\ndef score(episode): return {}")
    marl.record(f"{script}:Signs", largest, episodes=4, out=tmp_path / "games")
    (path,) = (tmp_path / "games").iterdir()
    trap = tmp_path / "trap.py"
    trap.write_text(f"open({str(mark)!r}, 'w').close()\ndef score(episode): return {{}}")
    become_another_user()
    with pytest.raises(marl.TrustError, match=r"env: .*their_env.py:Signs"):
        marl.imitate(path.parent, out=tmp_path / "a", steps=10)
    assert marl.imitate(path.parent, env=Signs, out=tmp_path / "a", steps=10).evaluate(2).episodes

    tree = read_archive(path)
    tree["settings"]["outcome"] = {"code": {"import": f"{trap}:score", "script": False}}
    write_archive(path, tree)
    with pytest.raises(marl.TrustError, match=r"outcome: .*trap.py:score"):
        marl.imitate(path.parent, env=Signs, out=tmp_path / "b", steps=10)
    assert not mark.exists()
    marl.imitate(path.parent, trust=True, out=tmp_path / "b", steps=10)
    assert mark.exists()


def test_games_of_an_env_object_give_a_run_that_asks_for_its_env(tmp_path):
    env = marl.Recorder(Signs(), tmp_path / "games")
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 1))
    with pytest.warns(UserWarning, match="only one distinct game"):
        run = marl.imitate(tmp_path / "games", out=tmp_path / "run", steps=10)
    assert run.metrics[-1]["policy/main/held_out_decisions"] == 0
    assert marl.evaluate(Signs, run, episodes=2).episode_return == {"main": 11}
    with pytest.raises(marl.SettingsError, match="give it again with --env"):
        run.evaluate()
