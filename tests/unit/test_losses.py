"""Targets, losses and weights against values worked by hand, and stacked agents against plain loops."""

import copy
import math

import cenra_dqn
import cenra_sac
from cenra_envs import Step, load_suite

import pytest
import torch
import torch.nn.functional as F
from helpers import build, each_backbone, each_preset, random_batch, set_output, transitions
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

REWARDS, TERMINATED = [[1, 2], [3, 4]], [[0, 1], [0, 0]]  # with next value 10 and gamma 0.9: targets 10, 2, 12, 13


def test_sac_critic_loss_by_hand():
    suite, args = build(cenra_sac, gamma=0.9)
    agents, batch = cenra_sac.PolicyAgents(suite, args), random_batch(cenra_sac, suite, 2, terminated=TERMINATED)
    set_output(agents.targets.net, [[[10.0]], [[50.0]], [[30.0]], [[10.0]]])  # the smaller twin is 10 in both tasks
    set_output(agents.critics.net, 0.0)
    # Huber with delta 5: 37.5, 2, 47.5, 52.5. The mean over rows, summed over the twins.
    assert agents.critic_loss(transitions(cenra_sac, batch, tensor(REWARDS)), 9.0).tolist() == pytest.approx(
        [2 * 19.75, 2 * 50]
    )
    args.huber_delta = None
    assert agents.critic_loss(transitions(cenra_sac, batch, tensor(REWARDS)), 0.0).tolist() == pytest.approx(
        [2 * 52, 2 * 156.5]
    )


@pytest.mark.parametrize(("double_q", "next_value"), [(True, 10), (False, 20)])
def test_dqn_loss_by_hand(double_q, next_value):
    suite, args = build(cenra_dqn, gamma=0.9, double_q=double_q, action_gap=0.5)
    agents, batch = cenra_dqn.PolicyAgents(suite, args), random_batch(cenra_dqn, suite, 2, terminated=TERMINATED)
    set_output(agents.targets.net, [20.0, 10.0, 0.0])
    set_output(agents.actors.net, [0.0, 1.0, -1.0])
    loss = agents.loss(transitions(cenra_dqn, batch._replace(action=tensor([[0, 1], [2, 0]])), tensor(REWARDS)))[0]
    later = 0.9 * next_value  # Q is 0, 1, -1, 0, so the action gap takes 0.5, 0, 1, 0.5 from the targets
    assert loss.tolist() == pytest.approx([((0.5 + later) ** 2 + 1) / 2, ((3 + later) ** 2 + (3.5 + later) ** 2) / 2])


@each_backbone
def test_value_objective_by_hand(script):
    suite, args = build(script, reward_gamma=0.9)
    agent = script.ValueRewardAgent(1, suite, args)
    set_output(agent.target.net, 0.0)  # V' = 0.5
    set_output(agent.critic.net, math.log(1 / 3))  # V = 0.25
    batch = random_batch(script, suite, 2, is_success=[[1, 0], [0, 1]], terminated=[[1, 0], [1, 0]])
    hit, going_on, failed = (
        0.8 * -math.log(0.25),
        0.8 * -(0.45 * math.log(0.25) + 0.55 * math.log(0.75)),
        0.2 * -math.log(0.75),
    )
    assert agent.loss(batch).item() == pytest.approx((hit + going_on) / 2 + (failed + hit) / 2)
    nothing = batch._replace(is_success=torch.zeros(2, 2), terminated=torch.ones(2, 2))
    assert agent.loss(nothing).item() == pytest.approx(2 * failed)
    assert_close(agent(batch.obs, batch.action), torch.full((2, 2), math.log(0.5) / 5))
    set_output(agent.target.net, -30.0)
    assert_close(agent(batch.obs, batch.action), -torch.ones(2, 2))


@each_backbone
@pytest.mark.parametrize(("rewards", "deltas"), [(REWARDS, [[8, 0], [10, 11]]), ([[0, 0], [0, 0]], [[7, -2], [7, 7]])])
def test_paper_objective_by_hand(script, rewards, deltas, monkeypatch):
    suite, args = build(script, reward_gamma=0.9)
    agent = script.PaperRewardAgent(1, suite, args)
    set_output(agent.target.net, 10.0)
    set_output(agent.critic.net, 2.0)
    batch, deltas = random_batch(script, suite, 2, reward=rewards, terminated=TERMINATED), tensor(deltas).float()
    loss, delta = agent.critic_loss(batch)
    assert_close(delta, deltas)
    assert_close(loss, (deltas**2).sum() / 2)

    set_output(agent.actor.net, 0.0)  # mean 0, log deviation -1.5
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    std = math.exp(-1.5)
    log_prob = -0.5 + 1.5 - 0.5 * math.log(2 * math.pi) - math.log(1 - math.tanh(std) ** 2)
    loss = agent.actor_loss(batch, delta)
    assert_close(loss, -log_prob * deltas.sum() / 2)
    loss.backward()  # the score function: d log pi / d mean = noise / std, so a positive delta raises the reward drawn
    assert_close(agent.actor.net.head.bias.grad.view(-1, 2)[:, 0].sum(), -deltas.sum() / 2 / std)


@each_backbone
def test_centring_is_per_task(script):
    suite, args = build(script, center_knowledge=True, knowledge_weight=10)
    batch, steps = transitions(script, random_batch(script, suite, 2), tensor(REWARDS)), tensor([[1, 2], [1, 1]])
    shaped = script.add_knowledge(batch, steps, tensor([[1.0, 3], [-5, -5]]), args)
    assert shaped.reward.tolist() == [[1 - 10, 2 + 20], [3, 4]]


@given(st.integers(0, 1000))
def test_tanh_gaussian_against_torch_distributions(seed):
    torch.manual_seed(seed)
    output = torch.randn(2, 5, 6, dtype=torch.float64) * 0.5
    state = torch.get_rng_state()
    sample, log_prob = cenra_sac.sample_tanh_gaussian(output)
    torch.set_rng_state(state)
    normal = Normal(output[..., :3], (-5 + 3.5 * (output[..., 3:].tanh() + 1)).exp())
    reference = TransformedDistribution(normal, TanhTransform(cache_size=1))  # atanh would lose a saturated sample
    expected = reference.rsample()
    assert_close(sample, expected)
    assert_close(log_prob, reference.log_prob(expected).sum(-1))


def weigh(steps, **flags):
    """The weights after steps of (hidden features, reward, done, success), each with a row for each of two tasks."""
    flags = {"task_weights": "both", "standardize_similarity": False} | flags
    suite, args = build(cenra_sac, num_envs=1, hidden_size=4, **flags)
    weights, rates = cenra_sac.TaskWeights(suite, args), cenra_sac.SuccessRate(suite, initial=0.0)
    for hidden, *outcome in steps:
        reward, done, success = (tensor(values).float()[:, None] for values in outcome)
        rates.add(done, success)
        weights.add(tensor(hidden).float()[:, None], Step(None, reward, None, None, done, None, success), rates)
    return weights


def share(a, b):
    return pytest.approx(
        [math.exp(a) / (math.exp(a) + math.exp(b)), math.exp(b) / (math.exp(a) + math.exp(b))], rel=1e-5
    )


HIDDEN = [[2, 0, 0, 0], [2, 4, 0, 0]]  # the centroid is (2, 2, 0, 0), so s = 4 / 2 and 12 / 2
STEPS = [([[9] * 4] * 2, [9, 9], [1, 1], [1, 1]), (HIDDEN, [1, 0], [1, 1], [1, 0]), (HIDDEN, [0, 0.5], [0, 1], [1, 1])]


def test_weights_by_hand():
    weights = weigh(STEPS, weight_window=2, similarity_share=0.25)  # the first step has left the window
    assert weights.similarity.tolist() == share(1 / 2, 1 / 6)
    assert weights.performance.tolist() == share(1 / (0.3 + 0.12 * 1.88), 1 / (0.3 + 0.12 * (1 + 0.88**2)))
    assert weigh(STEPS, weight_window=2, standardize_similarity=True).similarity.tolist() == share(1, -1)
    assert_close(weights.weights, 0.25 * weights.similarity + 0.75 * weights.performance)
    assert weigh(STEPS[1:], performance_measure="reward").performance.tolist() == share(1 / 0.5, 1 / 0.25)
    for kind, expected in ("similarity", weights.similarity), ("performance", weights.performance):
        assert_close(weigh(STEPS, weight_window=2, task_weights=kind).weights, expected)
    assert weigh(STEPS, task_weights="uniform").weights.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("measure", "rewards", "expected"),
    [
        ("reward", [0, 0], [0.5, 0.5]),
        ("success", [0, 0], [0.5, 0.5]),
        ("reward", [0, 1], [1, 0]),
        ("reward", [-3, 0], [0.5, 0.5]),
    ],
)
def test_weights_at_zero_reward(measure, rewards, expected):
    weights = weigh([([[0] * 4] * 2, rewards, [0, 0], [0, 0])], performance_measure=measure)
    assert weights.performance.tolist() == expected
    assert weights.similarity.tolist() == [0.5, 0.5]


@given(st.floats(0, 1))
def test_tasks_are_drawn_by_weight(first):
    weights = cenra_sac.TaskWeights(load_suite("2dmaze"), cenra_sac.Args())
    weights.weights[:] = tensor([first, 0, 1 - first, 0])
    shares = weights.sample_tasks(20_000).flatten().bincount(minlength=4) / 20_000
    assert_close(shares, weights.weights, atol=0.02, rtol=0)
    assert shares[1] == shares[3] == 0


def plain(mlp, index):
    """One of the stacked networks, from torch's own layers."""
    layers = []
    for stacked in [*mlp.layers, mlp.head]:
        layer = nn.Linear(*stacked.weight.shape[1:])
        layer.load_state_dict({"weight": stacked.weight[index].T, "bias": stacked.bias[index, 0]})
        layers += [layer, *[nn.LayerNorm(layer.out_features, elementwise_affine=False)] * mlp.layer_norm, nn.ReLU()]
    return nn.Sequential(*layers[: -1 - mlp.layer_norm])


def descend(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@each_preset
def test_stacked_sac_equals_a_loop_over_separate_agents(preset, monkeypatch):
    suite, args = build(cenra_sac, preset=preset, self_imitation=2 * (preset == "default"))
    agents, noise = cenra_sac.PolicyAgents(suite, args).double(), torch.randn(6, 1).double()
    start, batches = (
        copy.deepcopy(agents),
        [random_batch(cenra_sac, suite, 6, is_success=[[1, 0, 0] * 2] * 2) for _ in range(3)],
    )
    batches = [cenra_sac.Batch(*(field.double() for field in batch)) for batch in batches]
    monkeypatch.setattr(torch, "randn_like", lambda mean: noise.expand_as(mean))
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # Adam magnifies float32's rounding
    for net in (agents.actors.net, agents.critics.net, agents.targets.net):
        net.dtype = torch.float64
    for batch in batches:
        agents.update(transitions(cenra_sac, batch, gamma=args.gamma), True, True)

    for task in range(2):
        actor = plain(start.actors.net, task).double()
        critics = nn.ModuleList(plain(start.critics.net, 2 * twin + task) for twin in range(2)).double()
        targets, log_alpha = copy.deepcopy(critics), start.log_alpha[task].detach().clone().requires_grad_()
        rates = (actor.parameters(), args.policy_lr), (critics.parameters(), args.q_lr), ([log_alpha], args.alpha_lr)
        actor_adam, critic_adam, alpha_adam = (torch.optim.Adam(*pair) for pair in rates)

        def policy(obs, actor=actor):
            mean, log_std = actor(obs).chunk(2, -1)
            normal = Normal(mean, (-5 + 3.5 * (log_std.tanh() + 1)).exp())
            u = normal.loc + normal.scale * noise
            return u.tanh(), (normal.log_prob(u) - (1 - u.tanh() ** 2).log()).sum(-1)

        def values(nets, obs, action):
            return [net(torch.cat([obs, action], -1))[:, 0] for net in nets]

        for batch in batches:
            obs, action, reward, next_obs = (field[task] for field in batch[:4])
            with torch.no_grad():
                next_action, log_prob = policy(next_obs)
                bonus = -log_alpha.exp() * log_prob * (preset == "paper")
                target = reward + args.gamma * (torch.min(*values(targets, next_obs, next_action)) + bonus)
            error = F.mse_loss if preset == "paper" else nn.HuberLoss(delta=5)
            descend(sum(error(q, target) for q in values(critics, obs, action)), critic_adam)
            for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
                slow.data = (1 - args.tau) * slow.data + args.tau * fast.data
            alpha = log_alpha.exp().detach()
            for _ in range(2 if preset == "paper" else 1):
                new_action, log_prob = policy(obs)
                q1, q2 = values(critics, obs, new_action)
                value = torch.min(q1, q2) if preset == "paper" else (q1 + q2) / 2
                imitation = (actor(obs)[::3, 0].tanh() - action[::3, 0]).square().sum() / 6
                descend((alpha * log_prob - value).mean() + args.self_imitation * imitation, actor_adam)
                descend(-(log_alpha * (log_prob.detach() + args.target_entropy)).mean(), alpha_adam)

        pairs = (agents.actors, task, actor), (agents.critics, 2 + task, critics[1]), (agents.targets, task, targets[0])
        for stacked, index, separate in pairs:
            assert_close(plain(stacked.net, index).double().state_dict(), separate.state_dict(), atol=1e-6, rtol=0)
        assert_close(agents.log_alpha[task], log_alpha)


@each_backbone
@pytest.mark.parametrize("part", ["PolicyAgents", "ValueRewardAgent", "PaperRewardAgent"])
def test_one_tasks_batch_changes_no_other_tasks_agent(script, part):
    suite, args = build(script)
    start = script.PolicyAgents(suite, args) if part == "PolicyAgents" else getattr(script, part)(2, suite, args)
    batch, other = random_batch(script, suite, 5), random_batch(script, suite, 5)
    mixed = script.Batch(*(torch.stack([ours[0], theirs[1]]) for ours, theirs in zip(batch, other, strict=True)))
    assert all(torch.equal(weight[0], weight[1]) for weight in start.parameters()), "agents must start alike"
    ends = []
    for rows in (batch, mixed):
        agents = copy.deepcopy(start)
        torch.manual_seed(1)
        for _ in range(2):
            if part == "PolicyAgents":
                agents.update(transitions(script, rows), *agents.get_update_flags(0))
            else:
                agents.learn(rows, True)
                if agents.guide:
                    agents.guide.update(rows, torch.ones(2, 5), torch.zeros(2), None)
        ends.append(list(agents.parameters()))
    assert all(torch.equal(a[0::2], b[0::2]) for a, b in zip(*ends, strict=True))
    assert any(not torch.equal(a[1::2], b[1::2]) for a, b in zip(*ends, strict=True))


def test_stacked_convolutions_equal_conv2d():
    encoder, images = cenra_dqn.Encoder(2, (32, 32, 3), cenra_dqn.Args()).eval(), torch.randint(256, (2, 5, 32, 32, 3))
    for parameter in encoder.parameters():
        nn.init.normal_(parameter, std=0.2)
    for agent, stacked in enumerate(encoder(images.to(torch.uint8))):
        x = (images[agent].permute(0, 3, 1, 2) - 128) / 64
        for layer, side in zip(encoder.layers, (4, 2), strict=True):
            kernel = layer.weight[agent].view(side, side, x.shape[1], -1).permute(3, 2, 0, 1)
            x = F.conv2d(x, kernel, layer.bias[agent, 0], stride=side).relu()
        assert_close(stacked, x.permute(0, 2, 3, 1).flatten(1), atol=1e-4, rtol=1e-4)


def test_epsilon_schedule_and_held_actions():
    suite, args = build(cenra_dqn, num_envs=2000, end_e=0.1, exploration_fraction=0.5, random_hold=1)
    agents, obs = cenra_dqn.PolicyAgents(suite, args), torch.zeros(2, 2000, 1)
    assert [agents.update_schedules(at, True).item() for at in (0, 0.25, 0.5, 3)] == pytest.approx([1, 0.55, 0.1, 0.1])
    assert agents.update_schedules(0.9, is_learning=False) == 1 and agents.learning_rate == pytest.approx(1e-4)
    set_output(agents.actors.net, [0.0, 0.0, 1.0])
    greedy = agents.act(obs)
    assert (agents.exploration(greedy, tensor(0.3)) != 2).float().mean() == pytest.approx(0.2, abs=0.03)
    assert (agents.exploration(greedy, tensor(0.0)) == 2).all()
    args.random_hold = 3  # lengths 1, 2 and 3 have chances 0.5, 0.29 and 0.21
    first, second = agents.exploration(greedy, tensor(1.0)), agents.exploration(greedy, tensor(0.0))
    assert ((second == first) | (second == 2)).all()
    assert (second != 2).float().mean() == pytest.approx(0.5 * 2 / 3, abs=0.03)


def test_sac_explores_at_random_where_it_does_not_succeed():
    suite, args = build(cenra_sac, num_envs=4000, random_chance=0.2, random_hold=3)
    agents, planned = cenra_sac.PolicyAgents(suite, args), torch.full((2, 4000, 1), 5.0)
    agents.success.rate[:] = tensor([[0.25], [1]])
    assert agents.update_schedules(0, is_learning=False).tolist() == [[1], [1]]
    first = agents.exploration(planned, agents.update_schedules(0, is_learning=True))
    assert (first != 5).float().mean((1, 2)).tolist() == pytest.approx([0.15, 0], abs=0.02)
    assert -1 <= first[first != 5].min() < -0.95 and 0.95 < first[first != 5].max() <= 1
    second = agents.exploration(planned, tensor(0.0))
    assert ((second == first) | (second == 5)).all() and (second != 5)[0].float().mean() == pytest.approx(
        0.075, abs=0.02
    )


@given(st.lists(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=3, max_size=3), max_size=8))
def test_the_success_rate_against_a_loop(steps):
    rates, expected = cenra_sac.SuccessRate(load_suite("2dmaze", "test"), initial=0.5), 0.5
    for step in steps:
        rates.add(*tensor(step).float().T[:, None])
        wins = [won for ended, won in step if ended]
        for _ in wins:  # episodes that end together have no order
            expected = 0.88 * expected + 0.12 * sum(wins) / len(wins)
    assert rates.rate.item() == pytest.approx(expected, abs=1e-6)
