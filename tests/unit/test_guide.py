"""The reward agent's guide: its penalty, its advice, what it learns from, and what it keeps on new tasks."""

import copy
import math

import cenra_sac
from cenra_envs import Step

import pytest
import torch
from helpers import build, each_backbone, random_batch, set_output
from torch import tensor
from torch.testing import assert_close


def advising(script, first, trust, agents=1, **flags):
    """A guide whose advice is `first`, or that chance of action 0, and a batch of four actions."""
    suite, args = build(script, guide_weight=3, **flags)
    agent, batch = script.ValueRewardAgent(agents, suite, args), random_batch(script, suite, 2)
    agent.guide.penalty_scale.fill_(trust)
    if suite.discrete:
        set_output(agent.guide.net.net, [math.log(first), math.log(1 - first), -50])
        return agent, batch._replace(action=tensor([[0, 1], [2, 0]]))
    set_output(agent.guide.net.net, math.atanh(first))
    return agent, batch._replace(action=tensor([[[1.0], [0]], [[-1], [0.75]]]))


def squared_distances(script):
    """From the advice of 0.75 to the four actions, and to the advice of 0.25."""
    if script.PolicyAgents.discrete:
        return tensor([[0.125, 1.125], [1.625, 0.125]]) / 3, 0.5 / 3
    return tensor([[0.0625, 0.5625], [3.0625, 0]]), 0.25


@each_backbone
def test_the_penalty_by_hand(script):
    agent, batch = advising(script, 0.75, trust=0.5)
    set_output(agent.target.net, 0.0)
    assert_close(agent(batch.obs, batch.action), math.log(0.5) / 5 - 3 * 0.5 * squared_distances(script)[0])


@each_backbone
def test_the_loss_by_hand(script):
    (agent, batch), source = advising(script, 0.75, trust=0), advising(script, 0.25, trust=0.8)[0].guide
    exemplary, (to_actions, to_source) = tensor([[0.0, 1], [1, 0]]), squared_distances(script)
    if not script.PolicyAgents.discrete:  # the absolute error
        to_actions, to_source = to_actions.sqrt(), math.sqrt(to_source)
    imitation = (to_actions[0, 1] + to_actions[1, 0]) / 2
    assert_close(agent.guide.loss(batch, exemplary, None), imitation)
    assert_close(agent.guide.loss(batch, exemplary, source), imitation + 0.8 * to_source)


@pytest.mark.parametrize(
    ("agents", "caution", "trust"), [(1, None, [[0.216]]), (2, None, [[0.008], [1]]), (1, 5, [[0.07776]])]
)
def test_trust_is_a_power_of_the_best_success_so_far(agents, caution, trust):
    agent, batch = advising(cenra_sac, 0.5, trust=0, agents=agents, guide_caution=caution)
    for success in ([0.1, 0], [0.2, 1], [0, 0.5]):
        agent.guide.update(batch, torch.ones(2, 2), tensor(success), None)
    assert_close(agent.guide.penalty_scale, tensor(trust))


@each_backbone
def test_failures_on_new_tasks_erase_no_advice(script):
    suite, args = build(script)
    source, batch = script.Guide(1, suite, args), random_batch(script, suite, 64)
    source.penalty_scale.fill_(1)
    won = (torch.arange(64) < 32).float().expand(2, 64)
    batch = batch._replace(obs=batch.obs * 0.1 + 2 * won[..., None] - 1, action=torch.ones_like(batch.action))
    guide = copy.deepcopy(source)
    for _ in range(600):
        guide.update(batch, won, torch.zeros(2), source)
    assert guide(batch.obs, batch.action)[:, :32].max() < 0.01 < source(batch.obs, batch.action)[:, :32].min()
    assert_close(guide.net(batch.obs)[:, 32:], source.net(batch.obs)[:, 32:], atol=0.05, rtol=0)


def test_the_guide_fits_the_median_and_sees_only_portable_features():
    suite, args = build(cenra_sac, env_id="ml10-sparse", tasks=["push"], reward_lr=0.003)
    guide, batch = cenra_sac.Guide(1, suite, args), random_batch(cenra_sac, suite, 5)
    batch = batch._replace(
        obs=torch.ones(1, 5, 40), action=tensor([0.8, 0.8, 0.8, -1, -1])[None, :, None].repeat(1, 1, 4)
    )
    for _ in range(300):
        guide.update(batch, torch.ones(1, 5), torch.zeros(1), None)
    assert_close(guide.net(batch.obs), torch.full((1, 5, 4), 0.8), atol=0.05, rtol=0)  # the mean is 0.08

    obs = torch.rand(1, 1, 39) * 0.1 + tensor([0, 0.6, 0] * 13)
    obs[..., 11:18], moved = 0, obs.clone()
    moved[..., 11:18], moved[..., 7:11], moved[..., 18:36] = 0, 0.3, 0.2  # another turn, and another step before
    for place in (0, 4, 36):
        moved[..., place : place + 2] += 0.05
    assert_close(*(guide.net(suite.features(each)) for each in (obs, moved)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tasks", "rows"), [(["Left-v0"], 40), (["Left-v0", "Right-v0", "FarRight-v0"], 16)])
def test_a_private_agent_has_as_many_rows_as_the_central_one_has_of_its_task(tasks, rows):
    suite, args = build(cenra_sac, tasks=tasks, batch_size=16, reward_batch_size=40)
    drawn = cenra_sac.get_per_task_indices(cenra_sac.ReplayBuffer(suite, args, torch.device("cpu")), args)
    assert drawn.tolist() == [[task] * rows for task in range(len(tasks))]


def test_the_guide_aims_where_the_tasks_successes_were():
    suite, args = build(cenra_sac, env_id="ml10-sparse", tasks=["basketball", "push"], num_envs=3)
    advice, own = cenra_sac.GuidedExploration(suite, args), cenra_sac.SuccessRate(suite, initial=0.0)
    obs, no = suite.blank_obs(3), torch.zeros(2, 3)
    obs[..., 4:7] = obs[..., 36:] = tensor([0, 0.6, 0.1])
    reached = obs.clone()
    reached[..., 6] += tensor([0.1, 0.2, -0.1])
    advice.add(Step(reached, no, tensor([[1.0, 1, 0], [0, 0, 0]]), no, no, no, no), suite, own)
    expected = obs.clone()
    expected[0, :, 38] += 0.15
    assert_close(advice.get_guide_input(obs, suite), suite.features(expected), atol=1e-5, rtol=0)


@each_backbone
def test_the_guide_plays_whole_episodes_of_the_tasks_that_lag(script):
    agent, _ = advising(script, 0.999, trust=1)
    suite, args = build(script, env_id="2dmaze" if script.PolicyAgents.discrete else "mujococar", num_envs=4000)
    advice, own = script.GuidedExploration(suite, args), script.SuccessRate(suite, initial=0.0)
    own.rate[:, 0] = tensor([0, 0.6, 1, 0])
    planned = torch.full((4, 4000), 7) if suite.discrete else torch.full((4, 4000, 1), 7.0)
    no = torch.zeros(4, 4000)

    def sample_guided(advice):
        return (advice(torch.zeros(4, 4000, 1), planned, agent.guide, own, tensor(True)) != 7).view(4, -1)

    is_guided = sample_guided(advice)
    assert_close(is_guided.float().mean(1), tensor([0.5, 0.2, 0, 0.5]), atol=0.025, rtol=0)
    advice.add(Step(None, no, no, no, no, no, no), suite, own)
    assert torch.equal(sample_guided(advice), is_guided)

    advice.add(Step(None, no, no, no, no + 1, no, is_guided.float()), suite, own)  # only guided episodes succeed
    assert advice.success.rate[:, 0].tolist() == [1, 1, 0, 1] and own.rate[:, 0].tolist() == [0] * 4
    assert not torch.equal(sample_guided(advice), is_guided)

    agent.guide.penalty_scale.zero_()  # the guide has seen no success
    assert not sample_guided(script.GuidedExploration(suite, args)).any()


@each_backbone
def test_a_transferred_guide_rehearses_the_states_of_its_earlier_tasks(script):
    suite, args = build(script)
    source, batch = script.Guide(1, suite, args), random_batch(script, suite, 64)
    source.penalty_scale.fill_(1)
    earlier = torch.full((1, 8, 1), -1.0)
    batch = batch._replace(obs=batch.obs * 0.1 + 1, action=torch.ones_like(batch.action))
    bc_weight = (torch.arange(64) < 48).float().expand(2, 64)
    drifts = []
    for source.states in (None, earlier[0]):
        guide = copy.deepcopy(source)
        for _ in range(300):
            guide.update(batch, bc_weight, torch.zeros(2), source)
        drifts.append((guide.net(earlier) - source.net(earlier)).abs().max())
    assert drifts[1] < 0.05 < drifts[0]


@pytest.mark.parametrize(
    ("flags", "is_guided"), [({}, True), ({"hindsight": False}, False), ({"hindsight_bc": False}, False)]
)
def test_a_guide_without_bc_data_rolls_in_no_episode(flags, is_guided):
    suite, args = build(cenra_sac, env_id="ml10-sparse", tasks=["push"], num_envs=100, **flags)
    advice, success = cenra_sac.GuidedExploration(suite, args), cenra_sac.SuccessRate(suite, initial=0.0)
    advice(torch.zeros(1, 100, 40), torch.zeros(1, 100, 4), cenra_sac.Guide(1, suite, args), success, tensor(True))
    assert advice.is_guided.any() == is_guided
