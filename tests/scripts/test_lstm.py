"""Recurrent PPO: its cells, what its memory may and may not carry, and that it learns to remember."""

import numpy as np
import pytest
import torch
from copies import edited
from helpers import SCRIPTS, episodes, memory_games, network, scalars, state, summary, train, weights

import ppo_procgen_lstm as script
from cleanrl_utils import enjoy
from cleanrl_utils.evals import loop

BOTH_CELLS = pytest.mark.parametrize("layer_norm", [False, True])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def naive_cell(weights, inputs, firsts, c, h, layer_norm):
    """One game, from the equations, in float64."""

    def norm(x, name):
        if not layer_norm:
            return x
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    outputs, n = [], len(c)
    for x, first in zip(inputs, firsts, strict=True):
        if first:
            c, h = np.zeros(n), np.zeros(n)
        z = norm(weights["from_input.weight"] @ x, "input_norm") + weights["bias"]
        z = z + norm(weights["from_hidden.weight"] @ h, "hidden_norm")
        c = sigmoid(z[n : 2 * n]) * c + sigmoid(z[:n]) * np.tanh(z[3 * n :])
        h = sigmoid(z[2 * n : 3 * n]) * np.tanh(norm(c, "cell_norm"))
        outputs.append(h)
    return outputs, [c, h]


@BOTH_CELLS
@pytest.mark.parametrize("seed", range(3))
def test_the_cells_follow_their_equations(layer_norm, seed):
    torch.manual_seed(seed)
    cell = script.LSTM(5, 4, layer_norm).double().requires_grad_(False)
    weights = {name: tensor.normal_().numpy() for name, tensor in cell.state_dict().items()}
    inputs, memory, firsts = torch.randn(3, 7, 5).double(), torch.randn(3, 2, 4).double(), torch.rand(3, 7) < 0.3
    cell.from_hidden.forward = lambda h: h @ cell.from_hidden.weight.T  # in float64
    outputs, last = cell(inputs, firsts, memory)
    for game in range(3):
        expected = naive_cell(weights, inputs[game].numpy(), firsts[game], *memory[game].numpy(), layer_norm)
        np.testing.assert_allclose(outputs[game], expected[0], atol=1e-12)
        np.testing.assert_allclose(last[game], expected[1], atol=1e-12)


def test_the_plain_cell_is_torch_s_with_its_gates_reordered():
    cell, torch_s = script.LSTM(5, 4, layer_norm=False), torch.nn.LSTM(5, 4, batch_first=True)
    order = torch.arange(16).view(4, 4)[[0, 1, 3, 2]].flatten()
    ours = [cell.from_input.weight, cell.from_hidden.weight, cell.bias.data.normal_(), torch.zeros(16)]
    torch_s.load_state_dict({name: tensor[order] for name, tensor in zip(torch_s.state_dict(), ours, strict=True)})
    inputs = torch.randn(3, 6, 5)
    outputs, _ = cell(inputs, torch.zeros(3, 6, dtype=torch.bool), torch.zeros(3, 2, 4))
    torch.testing.assert_close(outputs, torch_s(inputs)[0])


@pytest.mark.parametrize(("name", "features"), [("impala", 256), ("cnn", 512), ("flat", 12288)])
def test_each_weight_matrix_starts_as_one_orthogonal_matrix(name, features):
    agent = network("ppo_lstm", network=name, lstm_size=8)
    inputs, hidden = agent.lstm.from_input.weight, agent.lstm.from_hidden.weight
    assert inputs.shape == (32, features) and not agent.lstm.bias.any()
    torch.testing.assert_close(inputs @ inputs.T, torch.eye(32), atol=1e-5, rtol=0)
    torch.testing.assert_close(hidden.T @ hidden, torch.eye(8), atol=1e-5, rtol=0)


def test_at_first_the_heads_see_as_much_of_what_changes_in_a_game_as_ppo_s_do():
    envs = script.make_envs(script.Args(env_id="starpilot", num_envs=1))
    envs.reset()
    frames = torch.from_numpy(np.concatenate([envs.step(np.array([t % 15]))[0] for t in range(64)]))
    envs.close()
    spreads = {}
    for algorithm, more in {"ppo": [], "ppo_lstm": [torch.zeros(64, dtype=torch.bool), torch.zeros(1, 2, 256)]}.items():
        torch.manual_seed(0)
        agent, seen = network(algorithm), []
        agent.critic.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.extend(inputs))
        with torch.no_grad():
            agent(frames, *more)
        spreads[algorithm] = seen[0][16:].std(0).mean()  # once the empty memory has filled
    assert spreads["ppo_lstm"] > spreads["ppo"] > 0


@BOTH_CELLS
def test_a_value_depends_on_the_earlier_frames_of_its_own_episode_and_on_nothing_else(layer_norm):
    torch.manual_seed(0)
    agent = network("ppo_lstm", network="cnn", lstm_size=8, layer_norm=layer_norm)
    obs, memory = (255 * torch.rand(2, 5, 64, 64, 3)).requires_grad_(), torch.randn(2, 2, 8, requires_grad=True)
    firsts = torch.zeros(2, 5, dtype=torch.bool)
    firsts[0, 2] = True
    values = agent(obs.flatten(0, 1), firsts.flatten(), memory)[1].view(2, 5)
    for game, step, frames, remembers in [(0, 1, [0, 1], True), (0, 3, [2, 3], False), (1, 3, [0, 1, 2, 3], True)]:
        to_frames, to_memory = torch.autograd.grad(values[game, step], [obs, memory], retain_graph=True)
        assert to_frames.flatten(2).any(2).nonzero().tolist() == [[game, frame] for frame in frames]
        assert to_memory.flatten(1).any(1).nonzero().tolist() == [[game]] * remembers


@BOTH_CELLS
def test_the_first_minibatch_repeats_the_rollout_whose_episodes_end_anywhere(layer_norm, monkeypatch):
    """A policy that has barely begun hides a wrong memory, so this one leans on its memory heavily."""
    seen, make_network, ppo_loss = [], script.make_network, script.ppo_loss

    def sharp(args, envs):
        agent = make_network(args, envs)
        agent.actor.weight.data.normal_()
        return agent

    def spy(agent, rollouts, memory, *rest):
        batch = script.Batch(*(x.flatten(0, 1) for x in rollouts))
        with torch.no_grad():
            log_probs, values, _ = agent(batch.obs, batch.firsts, memory)
            forgetful = agent(batch.obs, batch.firsts, 0 * memory)[1]
        ratio = (log_probs.gather(1, batch.actions[:, None])[:, 0] - batch.log_probs).exp()
        seen.append((ratio, values - batch.values, forgetful - batch.values, rollouts.firsts))
        return ppo_loss(agent, rollouts, memory, *rest)

    monkeypatch.setattr(script, "make_envs", lambda args, seeds, name=None: memory_games(seeds, longest=6))
    monkeypatch.setattr(script, "make_network", sharp)
    monkeypatch.setattr(script, "ppo_loss", spy)
    train("ppo_lstm", layer_norm=layer_norm, num_envs=8, num_steps=10, total_timesteps=320)
    for iteration, (ratio, error, forgetful_error, firsts) in enumerate(seen[::2]):
        assert (ratio - 1).abs().max() < 1e-4 and error.abs().max() < 1e-4 and firsts[:, 1:].any()
        assert iteration == 0 or forgetful_error.abs().max() > 1e-3
    assert (seen[1][0] - 1).abs().max() > 1e-3  # the second minibatch has new weights


def test_each_epoch_takes_every_game_once_whole_and_in_order(monkeypatch):
    shown, batches, ppo_loss, act = [], [], script.ppo_loss, script.sample_actions
    monkeypatch.setattr(script, "ppo_loss", lambda *inputs: (batches.append(inputs[1].obs), ppo_loss(*inputs))[1])
    monkeypatch.setattr(script, "sample_actions", lambda *inputs: (shown.append(inputs[1].clone()), act(*inputs))[1])
    train("ppo_lstm", network="cnn", total_timesteps=32, update_epochs=4)
    games = [game.numpy().tobytes() for game in torch.stack(shown[:8], dim=1)]
    drawn = [games.index(game.numpy().tobytes()) for obs in batches for game in obs]
    epochs = np.reshape(drawn, (4, 4))
    assert (np.sort(epochs) == range(4)).all() and len(np.unique(epochs, axis=0)) > 1


@pytest.mark.parametrize(
    ("term", "is_split"),
    [
        ("0", True),
        ("(v[:, 1:] - v[:, :-1]).square().mean()", True),
        ("values.std()", False),
        ("sum((v[:, t] - v[:, t - 1]).square().sum() for t in range(1, v.shape[1]))", False),
        ("sum(F.cross_entropy(v[:, t, None] * v[:, 0], torch.arange(len(v))) for t in range(20, v.shape[1]))", False),
    ],
)
def test_a_cpu_s_pieces_of_whole_games_give_the_minibatch_s_gradient(term, is_split, capsys):
    edits = [("args.ent_coef * entropy,", f"args.ent_coef * entropy + {term},"), ("size=256,", "size=40,")]
    edits += [("    ratio = log_ratio.exp()\n", "...    v = values.unflatten(0, (len(memory), -1))\n")]
    plain = [("accelerator.in_pieces(accelerator.forward(ppo_loss), size=40, steps=args.num_steps)", "ppo_loss")]
    plain += [("PiecewiseSequential(*layers)", "nn.Sequential(*layers)")]
    gradients = []
    for name, more in {"ours": [], "plain": plain}.items():
        copy = edited("ppo_lstm", *edits, *more)
        copy.make_envs = lambda args, seeds, name=None: memory_games(seeds, longest=9)
        copy.run(name, num_envs=3, num_steps=40, num_minibatches=1, total_timesteps=240, learning_rate=1e-30)
        gradients.append(
            torch.cat([x["exp_avg"].flatten() for x in state(name)["parts"]["optimizer"]["state"].values()])
        )
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()
    assert ("taken whole" not in capsys.readouterr().out) == is_split


def test_without_its_cell_it_plays_and_learns_as_ppo_does(monkeypatch):
    """With one minibatch, the order in which the two scripts draw their samples does not matter."""
    monkeypatch.setattr(torch, "randperm", torch.arange)
    no_cell = "self.lstm = nn.Module(); self.lstm.forward = lambda x, firsts, memory: (x, memory)"
    copy = edited("ppo_lstm", ("self.lstm = LSTM(features, lstm_size, layer_norm)", no_cell))
    flags = dict(network="cnn", num_envs=4, num_steps=64, num_minibatches=1, update_epochs=2, total_timesteps=768)
    ours, ppo = copy.run("ours", **flags, lstm_size=512), train("ppo", "ppo", **flags)
    assert episodes(ours) == episodes(ppo) and len(episodes(ppo)) > 3
    torch.testing.assert_close(weights(ours), weights(ppo), atol=2e-5, rtol=0)  # Adam's steps are 5e-4


def test_a_game_s_evaluation_does_not_depend_on_the_games_beside_it():
    torch.manual_seed(0)
    agent, args = network("ppo_lstm", network="cnn", lstm_size=16), script.Args(lstm_size=16, eval_episodes=4)
    agent.actor.weight.data.normal_(std=30)
    together, alone = loop.play(script, args, agent), loop.play(script, args, agent, show=lambda frame: None)
    assert together == alone and len(set(together.lengths)) > 2


@pytest.mark.parametrize(
    ("algorithm", "flags"), [("ppo_lstm", {}), ("ppo_lstm", {"layer_norm": True}), ("ppo", {})], ids=str
)
def test_only_an_agent_with_memory_answers_after_the_cue_has_gone(algorithm, flags):
    line = "    return recorded(envs, video_name)\n"
    copy = edited(algorithm, (line, "    return __import__('helpers').memory_games(seeds)\n"))
    flags = flags | dict(total_timesteps=6400, num_envs=16, num_steps=8, update_epochs=2, learning_rate=5e-3, gamma=0.9)
    flags |= {"network": "flat", "lstm_size": 64} if algorithm == "ppo_lstm" else {"network": "mlp"}
    run = copy.run(**flags, save_model=True, eval_episodes=256)
    in_training = np.mean([score for _, score, _ in episodes(run)][-300:])
    played = enjoy.enjoy(enjoy.Args(run_dir="run", cuda=False))
    assert played.returns == summary(run)["evaluation"]["returns"]
    low, high = (0.9, 1) if algorithm == "ppo_lstm" else (0.4, 0.6)
    assert low < in_training <= high and low < played.mean <= high


def test_it_logs_what_ppo_logs_and_resumes_with_new_episodes():
    runs = [train(algorithm, algorithm, network="cnn") for algorithm in ("ppo", "ppo_lstm")]
    assert scalars(runs[0]).keys() == scalars(runs[1]).keys()
    script.train(SCRIPTS["ppo_lstm"].Args(resume="ppo_lstm", total_timesteps=160))
    assert (summary(runs[1])["global_step"], summary(runs[1])["gradient_steps"]) == (160, 10)
