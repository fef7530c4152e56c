"""The memories of the saccade model, its rewards, and what it ignores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh import logs
from bdh.runs.configs import compose
from bdh.training.gdpo import policy_metrics
from bdh.vision.saccade import features
from bdh.vision.saccade.model import RecurrentAttention
from bdh.vision.saccade.objective import SaccadeObjective, views_of
from bdh.vision.saccade.policy import ActionInputs, draw_action_inputs
from bdh.vision.saccade.synapses import FactoredHebbian
from bdh.vision.saccade.task import SaccadeTask
from bdh.vision.saccade.types import Glimpses
from tests.helpers import TINY_SACCADE, TINY_VISION, assert_close

pytestmark = pytest.mark.thorough

MEMORIES = ["synapses", "features"]
TRAINING = bdh.Context(jnp.array(0), jax.random.key(0), True, jnp.arange(2))


def task_and_weights(**mode):
    """Drawn on the host, which is quicker than compiling `init`."""
    task, rng = SaccadeTask(compose([*TINY_SACCADE, {"mode": mode}])), np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    return task, jax.tree.map(lambda leaf: 0.3 * rng.standard_normal(leaf.shape, np.float32), shapes)


def outputs(task, variables, batch, actions, forced):
    """After each glimpse: the gaze, the logits and the reconstruction. `actions` is (K, 3)."""

    def run(network):
        shape = (len(actions), len(batch["label"]), 1, 3)
        inputs = ActionInputs(
            jnp.zeros(shape), jnp.broadcast_to(actions[:, None, None], shape), forced[:, None, None, None]
        )
        trajectory, _ = network.encoder(views_of(task.config, batch), inputs)
        return trajectory.actions, network.classifier(trajectory.seen.summary), network.reconstructions(trajectory.seen)

    return SaccadeObjective(task.config, task.source.classes).apply(variables, method=run)


@pytest.mark.parametrize("tokens_a_call", [1, 2])
def test_the_factored_synapses_are_the_papers_layer_without_decay(tokens_a_call):
    sizes, v = {"n_embd": 8, "n_head": 2, "n_layer": 2}, jax.random.normal(jax.random.key(0), (3, 6, 8))
    paper = bdh.BDHLayer(**sizes, rotary_embedding="alibi", alibi_slopes=(0.0, 0.0))
    variables = jax.tree.map(lambda leaf: 10 * leaf, jax.jit(paper.init)(jax.random.key(1), v))
    expected, synapses = jax.jit(paper.apply)(variables, v)
    factored = bdh.BDHLayer(**sizes, memory=FactoredHebbian, memory_options={"length": 6})
    state, parts, step = factored.initial_state(3), [], jax.jit(factored.apply)
    for first in range(0, 6, tokens_a_call):
        part, state = step({"params": variables["params"]}, v[:, first : first + tokens_a_call], state)
        parts.append(part)
    assert_close(np.concatenate(parts, 1), expected)
    assert_close(np.einsum("blthn,bltd->blhnd", *state.rho), synapses.rho)


@pytest.mark.parametrize("wiped", [False, True])
@pytest.mark.parametrize("memory", MEMORIES)
def test_the_gaze_and_the_outputs_know_an_earlier_glimpse_only_through_the_memory(memory, wiped):
    task, variables = task_and_weights(memory=memory, wipe_memory=wiped)
    batch, forced = task.valid_data()[:2].batch(2)[0], np.array([True, True, False])
    run = jax.jit(lambda first: outputs(task, variables, batch, jnp.stack([first, *np.full((2, 3), 0.4)]), forced))
    one, other = run(np.float32([0.2, 0.2, 0.1])), run(np.float32([0.8, 0.7, 0.3]))
    for index, first, second in zip((2, 1, 1), one, other, strict=True):
        difference = np.abs(first[index] - second[index]).max()
        assert difference == 0 if wiped else difference > 1e-4


@pytest.mark.parametrize("memory", MEMORIES)
def test_no_pixel_bypasses_the_network(memory):
    task, variables = task_and_weights(memory=memory)
    batch, zeros = task.valid_data()[:2].batch(2)[0], jax.tree.map(np.zeros_like, variables)
    *_, pixels = jax.jit(lambda: outputs(task, zeros, batch, np.full((2, 3), 0.5), np.ones(2, bool)))()
    np.testing.assert_allclose(pixels, np.broadcast_to([0.485, 0.456, 0.406], pixels.shape), atol=1e-6)


def test_a_token_reads_and_writes_at_its_place_on_the_level_of_its_size():
    places = np.float32([[0.6, 0.65, 0.85, 0.9], [0.1, 0.15, 0.35, 0.4]])[None, None]  # x, then y
    for spacing, level in ((1 / 8, slice(0, 16)), (1 / 4, slice(16, 20))):
        weights = features.cell_weights(Glimpses(None, places, np.full_like(places, spacing), None), 2, [4, 2, 1])[0]
        np.testing.assert_allclose(weights.sum(1), 1, atol=1e-6)
        assert (weights[:, level].sum(1) > 0.75).all()
        assert weights[:, :16].argmax(1).tolist() == [2, 3, 6, 7]


def test_the_eyes_share_the_feature_grids():
    task, variables = task_and_weights(memory="features", num_eyes=2)
    batch = task.valid_data()[:1].batch(1)[0]

    @jax.jit
    def first_eyes_tokens(second_eyes_first_action):
        actions = jnp.full((2, 1, 2, 3), 0.4).at[0, 0, 1].set(second_eyes_first_action)
        inputs = ActionInputs(jnp.zeros_like(actions), actions, jnp.ones((2, 1, 1, 1), bool))
        network = task.objective.bind(variables)
        return network.encoder(views_of(task.config, batch), inputs)[0].tokens

    difference = np.abs(first_eyes_tokens(0.1) - first_eyes_tokens(0.6)).max((1, 2, 3))
    assert difference[0] == 0 and difference[1] > 1e-3


def test_each_batch_draws_its_glimpses_and_pays_for_those_alone():
    task, variables = task_and_weights(num_glimpses=3, min_glimpses=2, gaze="fixed", pixel_weight=0)
    batch = task.train_data()[:2].batch(2)[0]
    plain = {"augment": {"min_scale": 1.0, "max_aspect": 1.0, "flip_prob": 0.0}}
    task = SaccadeTask(compose([task.config, plain]))
    loss = jax.jit(lambda key: task.loss(variables, batch, bdh.Context(0, key, True, jnp.arange(2))).loss)
    drawn = np.unique([loss(jax.random.key(seed)) for seed in range(12)])

    model = type(task._model)(task.config, variables, 0)
    logits = model.look([task.train_images.open(index) for index in range(2)]).logits
    nats = np.log(np.exp(logits).sum(-1)) - logits[np.arange(2), :, batch["label"]]
    np.testing.assert_allclose(drawn, sorted([nats[:, :2].mean(), nats.mean()]), rtol=1e-4)


@pytest.mark.parametrize("memory", ["canvas", "synapses"])
def test_the_gain_over_a_blank_is_no_function_of_the_final_error(memory):
    def correlation(reward):
        task, variables = task_and_weights(memory=memory, hard_reward=reward, gdpo={"enabled": True, "group_size": 8})
        batch = task.train_data()[:2].batch(2)[0]
        return jax.jit(lambda: task.loss(variables, batch, TRAINING).metrics["reward_correlation"])()

    assert correlation("over_blank") < 0.95
    assert correlation("total") == pytest.approx(1, abs=1e-3)


def test_the_rewards_correlation_is_taken_within_groups():
    hard, easy = np.random.default_rng(0).normal(size=(2, 3, 5)) + 100 * np.arange(3)[:, None]
    zeros = jnp.zeros((3, 5))
    metrics = policy_metrics(hard, easy, advantages=zeros, log_prob=zeros, old_log_prob=zeros, config=bdh.GDPOConfig())
    expected = np.mean([np.corrcoef(*group)[0, 1] for group in zip(hard, easy, strict=True)])
    assert metrics["reward_correlation"] == pytest.approx(expected, abs=1e-3)


IGNORED = {
    "saccade": {
        "vision": {
            "patch_size": 2,
            "steps": 3,
            "use_cls_token": True,
            "attention_mode": "softmax",
            "projection_dim": 5,
        },
        "training": {"rollout_max_steps": 4, "rollout_backprop_steps": 1},
        "mode": {"pyramid_levels": 2, "subsamples": 2, "views": 3, "gdpo.group_size": 2, "reward_scale": 1.0},
        "augment": {"blur_prob": 0.5, "hue": 0.3, "resize_short": 20},
    },
    "mae": {"vision.projection_hidden_dim": 3},
    "lejepa": {"mode": {"mask_ratio": 0.5, "local_size": 8}},
}


@pytest.mark.parametrize("mode", IGNORED)
def test_keys_without_effect_are_each_reported_and_have_none(mode, capsys):
    def program(*sources):
        logs._said.clear()
        config = compose([*(TINY_SACCADE if mode == "saccade" else [TINY_VISION]), {"mode.type": mode}, *sources])
        task = bdh.runs.kinds.KINDS["vision"].make_task(config, None)
        variables, batch = jax.eval_shape(task.init, jax.random.key(0)), task.train_data()[:2].batch(2)[0]
        text = jax.jit(lambda variables: task.loss(variables, batch, TRAINING).loss).lower(variables).as_text()
        return text, [
            line.split()[1].split("=")[0] for line in capsys.readouterr().err.splitlines() if "ignored" in line
        ]

    (plain, unreported), (changed, reported) = program(), program(IGNORED[mode])
    assert plain == changed
    assert (unreported, sorted(reported)) == ([], sorted(bdh.config.layers.flatten(IGNORED[mode])))


def test_the_gazes_discount_scales_only_what_passes_through_the_sampler():
    def gradient(discount):
        config = compose([*TINY_SACCADE, {"mode.gaze_discount": discount}])
        model, images = RecurrentAttention(config), np.random.default_rng(0).standard_normal((1, 16, 16, 3), np.float32)
        inputs = draw_action_inputs(
            config, jax.random.split(jax.random.key(0), 1), group_size=1, glimpses=1, explore=False
        )
        shapes, rng = jax.eval_shape(model.init, jax.random.key(0), images, inputs), np.random.default_rng(1)
        variables = jax.tree.map(lambda leaf: 0.2 * rng.standard_normal(leaf.shape, np.float32), shapes)
        value = jax.value_and_grad(lambda variables: model.apply(variables, images, inputs)[0].seen.summary[0, 0, 0])
        return jax.jit(value)(variables)

    (value, whole), (same, part) = gradient(1.0), gradient(0.25)
    whole, part = whole["params"]["saccade"], part["params"]["saccade"]
    assert_close([same, part["layer"]], [value, whole["layer"]])
    assert np.abs(whole["policy"]["move"]["bias"]).max() > 0
    assert_close(part["policy"], jax.tree.map(lambda leaf: leaf / 4, whole["policy"]))
