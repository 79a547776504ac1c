"""The mechanism that defines each of the five methods in baselines/, against plain loops and values worked by hand."""

import copy
import math

import sac_baseline
from cenra_baselines import (
    cenra_released_dqn,
    cenra_released_sac,
    graph_dqn,
    graph_sac,
    mcal_dqn,
    mcal_sac,
    mtsac,
    paco_sac,
    picor_dqn,
    picor_sac,
    softmodule_sac,
)
from cenra_envs import Step
from cenra_envs.catalog import SUITES

import pytest
import torch
import torch.nn.functional as F
from helpers import DISCRETE, SHARING, build, random_batch, set_output, toy, transitions
from torch import tensor
from torch.testing import assert_close

# From their mean, the first two point 60 degrees apart and the third away from both.
EMBEDDINGS = tensor([[math.sqrt(3), 1], [math.sqrt(3), -1], [-2 * math.sqrt(3), 0]]) + 7


def agents_of(script, rows=6, **flags):
    torch.manual_seed(0)
    suite, args = build(script, env_id=toy(script, "Left", "Right", "FarRight"), **{"widening": 1} | flags)
    agents = script.PolicyAgents(suite, args, *[EMBEDDINGS] * (script in (graph_sac, graph_dqn)))
    return agents, random_batch(script, suite, rows)


@torch.no_grad()
def scramble(module):
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.3)
    return module


def affine(layer, x, index=0):
    return x @ layer.weight[index] + layer.bias[index, 0]


def activate(x):
    return F.layer_norm(x, x.shape[-1:]).relu()


def plain_mlp(mlp, x, index=0):
    for layer in mlp.layers:
        x = activate(affine(layer, x, index))
    return affine(mlp.head, x, index)


def gradients(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)


@pytest.mark.parametrize("script", SHARING, ids=lambda script: script.__name__)
def test_the_actor_is_shared_but_an_action_depends_on_its_own_row_and_task_alone(script):
    agents, batch = agents_of(script)
    actions = scramble(agents.actors)(batch.obs)
    changed = batch.obs.clone()
    changed[1, 2] += 1
    assert (agents.actors(changed) != actions).any(-1).nonzero().tolist() == [[1, 2]]
    assert len(agents.actors(torch.ones(3, 1, 1)).unique()) == 3
    before = agents.actors(batch.obs)
    actions[0].sum().backward()
    agents.actor_optimizer.step()
    assert (agents.actors(batch.obs)[1] != before[1]).all()


@pytest.mark.parametrize("script", [*SHARING, *DISCRETE], ids=lambda script: script.__name__)
def test_a_shared_network_is_twice_as_wide_as_one_tasks(script):
    actors = agents_of(script, hidden_size=23, widening=None)[0].actors
    assert any(46 in each.shape for each in actors.parameters())


@pytest.mark.parametrize("script", [graph_sac, graph_dqn], ids=lambda script: script.__name__)
def test_the_graphs_state_encoder_is_twice_as_wide_as_the_backbones_layers(script):
    encoder = agents_of(script, widening=None)[0].actors.net.observation_encoder
    assert [layer.weight.shape[-1] for layer in encoder.layers] == [2 * 128, 2 * 128]


@pytest.mark.parametrize("script", DISCRETE, ids=lambda script: script.__name__)
def test_one_tasks_rows_teach_the_discrete_policy_of_the_others(script):
    agents, batch = agents_of(script)
    output = agents.actors.logits if script is mcal_dqn else agents.actors.get_values
    before = output(batch.obs)
    before[0].sum().backward()
    agents.optimizer.step()
    assert (output(batch.obs)[1] != before[1]).all()


def test_discrete_mcal_values_each_tasks_best_action_and_teaches_it_to_the_shared_actor():
    agents, batch = agents_of(mcal_dqn, action_gap=0)
    with torch.no_grad():
        for networks in (agents.actors, agents.targets):
            networks.net.head.weight.zero_()
            networks.net.head.bias.copy_(tensor([[[1.0, 2, 3]], [[6, 5, 4]], [[7, 9, 8]]]))
        set_output(agents.actors.logits[1].net, [0, math.log(2), 0])  # chances of 1/4, 1/2 and 1/4
    batch = batch._replace(action=0 * batch.action, reward=0 * batch.reward)
    loss, values = agents.loss(transitions(mcal_dqn, batch, gamma=1))
    best = values.argmax(-1, keepdim=True)
    assert loss.tolist() == [(3 - 1) ** 2, (6 - 6) ** 2, (9 - 7) ** 2]
    assert_close(agents.actor_loss(batch.obs, best), tensor([4.0, 4, 2]).log())
    assert (agents.act(batch.obs) == 1).all()


def test_discrete_picors_turn_is_the_tasks_own_loss_and_moves_its_head_alone():
    agents, batch = agents_of(picor_dqn)
    for task in (1, 2):
        before, expected = copy.deepcopy(agents), agents.loss(transitions(picor_dqn, batch))[0][task]
        own = picor_dqn.Transitions(*(column[task : task + 1] for column in transitions(picor_dqn, batch)))
        assert_close(agents.update_task(tensor([task]), own, False)["losses/td_loss"], expected)
        moved = agents.actors.net.net.head.bias != before.actors.net.net.head.bias
        assert moved.view(3, 3).any(1).tolist() == [each == task for each in range(3)]


def test_mcal_trains_a_tasks_own_critics_only():
    agents, batch = agents_of(mcal_sac)
    losses = agents.critic_loss(transitions(mcal_sac, batch), 0.0)
    for task in range(3):
        for gradient in gradients(losses[task], agents.critics):
            assert gradient.flatten(1).any(1).tolist() == [critic % 3 == task for critic in range(6)]


def test_mcals_actor_climbs_each_tasks_own_critics():
    agents, batch = agents_of(mcal_sac)
    with torch.no_grad():
        agents.critics.net.head.weight.zero_()
        agents.critics.net.head.bias.copy_(tensor([1.0, 2, 3, 11, 22, 33]).view(6, 1, 1))
    assert agents.actor_loss(transitions(mcal_sac, batch), 0.0)[0].tolist() == [-6, -12, -18]


def test_paco_runs_each_task_on_its_mixture_of_the_sets():
    agents, batch = agents_of(paco_sac, parameter_sets=4)
    net = agents.critics.net
    assert net.w is agents.actors.net.w and net.w is not agents.targets.net.w
    assert all((sets[:4] == sets[0]).all() for sets in net.sets.parameters())
    q = scramble(agents.critics)(batch.obs, batch.action)
    for twin in range(2):
        for task in range(3):
            mixed = copy.deepcopy(net.sets)
            for sets in mixed.parameters():
                sets.data = sum(net.w[task, k] * sets[4 * twin + k] for k in range(4))[None]
            assert_close(q[twin, task], plain_mlp(mixed, torch.cat([batch.obs, batch.action], -1)[task])[:, 0])


def test_paco_keeps_an_exploding_task_from_the_sets_and_remixes_it():
    def after(reward, **flags):
        agents, batch = agents_of(paco_sac, **flags)
        agents.update(transitions(paco_sac, batch, batch.reward + tensor(reward)[:, None]), True, True)
        return agents

    one, other = after([0, 0, 1e4]), after([0, 0, -1e6])
    assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)
    w = one.actors.net.w.detach()
    shares = torch.linalg.lstsq(w[:2].T, w[2:].T).solution[:, 0]
    assert_close(shares @ w[:2], w[2])
    assert shares.sum().item() == pytest.approx(1, abs=1e-4) and (shares > 0).all()
    # Under the limit the task counts, and so it does if no task is left to protect.
    for reward, flags in ([0, 0, 1e6], {"loss_limit": 1e9}), ([1e6] * 3, {}):
        assert after(reward, **flags).critics.net.sets.head.bias.min() > 0
        assert after([-value for value in reward], **flags).critics.net.sets.head.bias.max() < 0


@pytest.mark.parametrize(("layers", "n"), [(1, 2), (2, 2), (4, 3)])
def test_soft_modules_against_a_plain_loop(layers, n):
    agents, batch = agents_of(softmodule_sac, module_layers=layers, num_modules=n, module_size=5)
    net, q = agents.critics.net, scramble(agents.critics)(batch.obs, batch.action)
    for twin, task, row in [(0, 0, 0), (1, 2, 5), (1, 0, 3)]:
        x = torch.cat([batch.obs, batch.action], -1)[task, row]
        f = affine(net.encoder[1], activate(affine(net.encoder[0], x, twin)), twin)
        e = affine(net.router[0], (f * net.task_embedding[twin, task, 0]).relu(), twin)
        e, seen = affine(net.router[1], e.relu(), twin), []
        outputs = affine(net.first_modules, activate(f), twin).chunk(n)
        for layer in range(layers):
            state = affine(net.recall[layer - 1], torch.cat(seen), twin) * e if seen else e
            shares = affine(net.logits[layer], state.relu(), twin).view(-1, n).softmax(1)
            seen.append(shares.flatten())
            inputs = [activate(sum(shares[i, j] * outputs[j] for j in range(n))) for i in range(len(shares))]
            if layer < layers - 1:
                outputs = [affine(net.later_modules[layer], inputs[i], twin * n + i) for i in range(n)]
        assert_close(q[twin, task, row], affine(net.head, inputs[0], twin)[0])


def test_soft_modules_weigh_a_colder_task_more(monkeypatch):
    agents, batch = agents_of(softmodule_sac)
    agents.log_alpha.data = tensor([[1.0], [0.5], [0.2]]).log()  # 1 / alpha is 1, 2, 5
    minimized = []
    monkeypatch.setattr(agents, "critic_loss", lambda *_: tensor([8.0, 0, 0]))
    monkeypatch.setattr(agents, "actor_loss", lambda *_: (tensor([0, 8.0, 80]), torch.zeros(3, 1)))
    monkeypatch.setattr(softmodule_sac, "minimize", lambda loss, _: minimized.append(loss.item()))
    agents.update(transitions(softmodule_sac, batch), True, True)
    assert minimized[:2] == pytest.approx([3, 6 + 150])


def test_picors_turn_trains_one_tasks_heads_and_temperature():
    agents, batch = agents_of(picor_sac)
    before = copy.deepcopy(agents)
    batch = picor_sac.Batch(*(column[:1] for column in batch))
    agents.update_task(tensor([1]), transitions(picor_sac, batch), True, False)
    moved = lambda read: (read(agents) != read(before)).flatten().tolist()  # noqa: E731
    assert moved(lambda each: each.log_alpha) == [False, True, False]
    assert moved(lambda each: each.critics.net.net.head.bias) == [False, True, False] * 2
    assert moved(lambda each: each.actors.net.net.head.bias) == [False, False, True, True, False, False]
    before = copy.deepcopy(agents)  # the next task's turn, when the first has left Adam some momentum
    agents.update_task(tensor([2]), transitions(picor_sac, batch), True, False)
    assert moved(lambda each: each.log_alpha) == [False, False, True]
    assert moved(lambda each: each.critics.net.net.head.bias) == [False, False, True] * 2
    assert moved(lambda each: each.critics.net.net.head.weight[:, 0]) == [False, False, True] * 2
    assert moved(lambda each: each.actors.net.net.head.bias) == [False] * 4 + [True] * 2


def correction_of(env_id, decisions, **flags):
    torch.manual_seed(0)
    suite, args = build(picor_sac, env_id=env_id, round_decisions=decisions, num_envs=2, **flags)
    agents, replay = picor_sac.PolicyAgents(suite, args), picor_sac.ReplayBuffer(suite, args, torch.device("cpu"))
    batch = random_batch(picor_sac, suite, 2 * decisions)
    return picor_sac.Correction(suite, args, agents, replay), agents, batch, replay, suite


def test_picor_corrects_on_the_latest_round_in_order():
    correction, agents, _, replay, suite = correction_of(toy(picor_sac, "Clocks"), 3, buffer_size=8)
    for time in range(6):
        mark = 100 * tensor([[0.0], [1]]) + 10 * time + tensor([0, 1])
        step = Step(suite.blank_obs(2), mark, *[0 * mark] * 2, mark, 0 * mark, 0 * mark)
        replay.add(suite.features(step.next_obs), suite.blank_action(2), step, suite, agents)
        correction.add(step)
    expected = [[30, 31, 40, 41, 50, 51], [130, 131, 140, 141, 150, 151]]
    assert correction.get_latest_round(replay)[0].reward.tolist() == correction.done.flatten(1).tolist() == expected


def test_picors_advantages_by_hand():
    correction, _, batch, *_ = correction_of("toys:Left-v0", 3, gamma=0.5, gae_lambda=0.5)
    with torch.no_grad():
        correction.value.net.head.weight.zero_()
        correction.value.net.head.bias.fill_(2)
    # The first environment is cut off at its second decision, and the second terminates at its first.
    correction.done[0, 1, 0] = correction.done[0, 0, 1] = 1
    batch = batch._replace(terminated=tensor([[0.0, 1, 0, 0, 0, 0]]))
    reward = tensor([[1.0, 1, 5, 5, 9, 9]])  # TD errors 0, -1, 4, 4, 8, 8
    advantage, returns = correction.compute_advantages(batch, reward)
    raw = tensor([[1.0, -1, 4, 6, 8, 8]])
    assert_close(returns, raw + 2)
    assert_close(advantage, (raw - raw.mean()) / raw.std(correction=0))


def test_picors_correction_loss_is_the_weighted_clipped_objective():
    correction, agents, batch, *_ = correction_of(toy(picor_sac, "Line"), 1)
    agents.log_alpha.data = tensor([[1.0], [1 + math.log(3)]]).log()  # the weights are 1/4 and 3/4
    action, log_prob = sac_baseline.sample_tanh_gaussian(agents.actors.net(picor_sac.prepend_codes(batch.obs)))
    batch, other = batch._replace(action=action.detach()), scramble(copy.deepcopy(agents))
    mean, log_std = picor_sac.get_mean_and_log_std(other.actors.net(picor_sac.prepend_codes(batch.obs)))
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    now = agents.compute_log_density(batch)
    assert_close(other.compute_log_density(batch) - now, squashed.log_prob(action).sum(-1) - log_prob)
    loss = correction.loss(agents, batch, now - tensor([[2, 2], [0.5, 0.5]]).log(), tensor([[1.0, -1], [1, -1]]))
    assert loss.item() == pytest.approx(-(1.2 - 2) / 2 / 4 - (0.5 - 0.8) / 2 * 3 / 4)


def test_picors_correction_moves_the_actor_towards_the_better_actions():
    correction, agents, batch, *_ = correction_of(toy(picor_sac, "Line"), 50, gamma=0)
    batch = batch._replace(action=agents.act(batch.obs))
    before, offset = agents.actors(batch.obs), batch.action - agents.actors(batch.obs).detach()
    correction.update(agents, batch, offset[..., 0] * tensor([[50], [-50]]))
    first, second = (agents.actors(batch.obs) - before).mean((1, 2))
    assert first > 0 > second


@pytest.mark.parametrize(
    ("flags", "edge"),
    [
        ({"adjacency": "soft"}, 0.5),
        ({"adjacency": "hard", "adjacency_threshold": 0.4}, 1),
        ({"adjacency": "hard", "adjacency_threshold": 0.6}, 0),
        ({"adjacency": "identity"}, 0),
    ],
)
def test_the_adjacency_by_hand(flags, edge):
    args = build(graph_sac, **flags)[1]
    assert_close(graph_sac.compute_adjacency(EMBEDDINGS, args), tensor([[1.0, edge, 0], [edge, 1, 0], [0, 0, 1]]))
    assert graph_sac.compute_adjacency(EMBEDDINGS[:1], args).tolist() == [[1]]


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_the_graph_against_plain_attention_over_all_nodes(layers):
    agents, batch = agents_of(graph_sac, graph_layers=layers, attention_heads=2, head_size=3)
    net, q = agents.critics.net, scramble(agents.critics)(batch.obs, batch.action)
    for twin, task, row in [(0, 0, 0), (1, 1, 5), (1, 2, 3)]:

        def encode(encoder, x, twin=twin):
            return activate(affine(encoder.layers[1], activate(affine(encoder.layers[0], x, twin)), twin))

        state, contexts = (
            encode(net.observation_encoder, torch.cat([batch.obs[task, row], batch.action[task, row]])),
            encode(net.context_encoder, net.embeddings),
        )
        nodes = (affine(net.from_state, state, twin) + affine(net.from_context, contexts, twin)).relu()
        read = [state, contexts[task], batch.action[task, row]]
        for kernel in net.kernels:
            parts = (affine(each, nodes, twin).view(3, 2, 3) for each in (kernel.query, kernel.key, kernel.value))
            heads = F.scaled_dot_product_attention(*(part.transpose(0, 1) for part in parts), net.log_adjacency)
            nodes = affine(kernel.merge, heads.transpose(0, 1).flatten(1), twin).relu()
            read.append(nodes[task])
        assert_close(q[twin, task, row], plain_mlp(net.readout, torch.cat(read), twin)[0])


def test_the_adjacency_changes_the_output_of_the_linked_tasks_only():
    outputs = []
    for adjacency in ("soft", "hard", "identity"):
        agents, batch = agents_of(graph_sac, adjacency=adjacency, adjacency_threshold=0.4)
        outputs.append(scramble(agents.actors)(batch.obs))
    for one, other in zip(outputs, outputs[1:] + outputs[:1], strict=True):
        assert (one != other).any(1).flatten().tolist() == [True, True, False]


def test_the_attention_layers_learn_and_the_targets_follow():
    agents, batch = agents_of(graph_sac, graph_layers=2)
    before = copy.deepcopy(agents.state_dict())
    agents.update(transitions(graph_sac, batch), True, True)
    weights = [name for name in before if ".kernels." in name and name.endswith("weight")]
    assert len(weights) == 3 * 2 * 4  # actor, critics and targets
    assert all((agents.state_dict()[name] != before[name]).any() for name in weights)


def test_every_continuous_task_has_a_description_of_its_own():
    for name in ("ml10-sparse", "ml50-sparse", "ml50-dense", "mujococar"):
        suite = SUITES[name]
        tasks = suite.train_tasks + suite.test_tasks
        assert len({suite.descriptions[task] for task in tasks}) == len(tasks)


def test_multi_task_sac_has_one_critic_pair_that_reads_the_task_code():
    suite, args = build(mtsac)
    agents, obs, action = mtsac.PolicyAgents(suite, args), torch.randn(2, 5, 1), torch.randn(2, 5, 1)
    values = agents.critics(obs, action)
    for task in range(2):
        coded = torch.cat([obs[task], action[task], torch.eye(2)[task].expand(5, 2)], -1)
        assert_close(values[:, task], agents.critics.net.net(coded.expand(2, -1, -1))[..., 0])


@pytest.mark.parametrize("script", [cenra_released_sac, cenra_released_dqn], ids=["sac", "dqn"])
def test_the_released_critics_loss_by_hand(script, monkeypatch):
    suite, args = build(script, reward_gamma=0.9)
    agent = script.ReleasedRewardAgent(2, suite, args)
    for network, value in zip([*agent.targets, *agent.critics], (10.0, 30.0, 0.0, 1.0), strict=True):
        set_output(network.net, value)
    monkeypatch.setattr(
        cenra_released_sac, "sample_tanh_gaussian", lambda x: (x[..., :1], torch.full(x.shape[:2], -2.0))
    )
    batch = random_batch(script, suite, 1, reward=[[1], [3]], terminated=[[0], [1]])
    target = 1 + 0.9 * (10 + 0.5 * 2)
    loss = agent.critic_loss(batch, torch.zeros(2, 1), 0.5)
    assert loss.item() == pytest.approx(target**2 + (target - 1) ** 2 + 3**2 + 2**2)
