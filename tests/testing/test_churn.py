import pytest
from mpe2 import simple_spread_v4
from pettingzoo.test import parallel_api_test

from marl.errors import SettingsError
from marl.testing import Churn, Timeline, assert_env_ok

HERD = Timeline("a and b and c and d start, masks are in infos, the episode is truncated at 400")


def course(env, seed):
    env.reset(seed=seed)
    listed = [list(env.agents)]
    while env.agents:
        env.step(dict.fromkeys(env.agents, 0))
        listed.append(list(env.agents))
    return listed


@pytest.mark.parametrize("fresh_ids", [False, True])
def test_a_real_env_gains_churn_and_still_keeps_the_rules(fresh_ids):
    report = assert_env_ok(
        lambda: Churn(simple_spread_v4.parallel_env(), death_rate=0.2, fresh_ids=fresh_ids),
        ticks=50,
    )
    assert report.episodes == 2 and report.population.births > 3 and report.population.deaths > 3
    assert [note.kind for note in report.notes] == ([] if fresh_ids else ["returning-id"])


@pytest.mark.filterwarnings("ignore")
def test_fresh_ids_pass_pettingzoos_own_test_and_keep_their_prefix():
    env = Churn(simple_spread_v4.parallel_env(), death_rate=0.3, fresh_ids=True)
    parallel_api_test(env)
    ids = {agent for agents in course(env, 0) for agent in agents}
    assert len(ids) > 3 and {agent.rpartition("_")[0] for agent in ids} == {"agent"}


def test_both_seeds_decide_the_course():
    env = Churn(HERD())
    first = course(env, 0)
    assert first == course(env, 0) == course(Churn(HERD()), 0)
    assert course(env, 1) != first != course(Churn(HERD(), seed=1), 0)


def test_rates_set_the_share_of_agents_present():
    listed = course(Churn(HERD(), death_rate=0.1, respawn_rate=0.4), 0)
    # Each agent is a two-state chain, present 0.4 / (0.1 + 0.4) of the time.
    assert sum(map(len, listed[:-1])) / (4 * 400) == pytest.approx(0.8, abs=0.06)


def test_zero_rates_change_nothing():
    assert course(Churn(HERD(), death_rate=0, late_share=0), 0) == course(HERD(), 0)


@pytest.mark.parametrize("text", [HERD.text, "a dies at 5, b dies at 9, c dies at 400"])
def test_someone_is_present_for_as_long_as_the_wrapped_env_runs(text):
    env = Churn(Timeline(text)(), death_rate=1, respawn_rate=0, late_share=1, arrival_rate=0)
    assert [len(agents) for agents in course(env, 0)] == [1] * 400 + [0]


def test_idle_plays_the_absent():
    played = set()

    def idle(agent, obs, info):
        played.add(agent)
        return 0

    course(Churn(HERD(), death_rate=0, late_share=1, arrival_rate=0, idle=idle), 0)
    assert played == {"b", "c", "d"}


def test_bad_arguments_are_refused():
    with pytest.raises(SettingsError, match="wraps a PettingZoo ParallelEnv"):
        Churn(HERD.aec_env())
    with pytest.raises(SettingsError, match="death_rate must be a number from 0 to 1"):
        Churn(HERD(), death_rate=1.5)
