"""The searching gaze, and stopping."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import bdh
from bdh.runs.configs import compose
from bdh.vision.saccade.policy import draw_action_inputs
from bdh.vision.saccade.search import SearchingGaze
from bdh.vision.saccade.stopping import Stopping, held
from bdh.vision.saccade.task import SaccadeTask
from tests.helpers import TINY_SACCADE, assert_close

pytestmark = pytest.mark.thorough

SEARCH = {"gaze": "search", "overview_size": 3, "pixel_weight": 0, "gdpo": {"enabled": True, "group_size": 3}}


def configured(**mode):
    return compose([*TINY_SACCADE, {"mode": SEARCH}, {"mode": mode}])


def drawn_weights(shapes, scale=0.3):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: scale * rng.standard_normal(leaf.shape, np.float32), shapes)


def searched(config, overview, rollouts, glimpses, explore=True, variables=None, sides=(1, 1)):
    keys = jax.random.split(jax.random.key(0), 1)
    inputs = draw_action_inputs(config, keys, group_size=rollouts, glimpses=glimpses, explore=explore)
    gaze, arguments = SearchingGaze(config), (overview[None], np.float32([sides]), inputs)
    if variables is None:
        variables = drawn_weights(jax.eval_shape(lambda: gaze.init(jax.random.key(0), *arguments, explore=False)), 0.1)
    return jax.jit(lambda: gaze.apply(variables, *arguments, explore=explore))(), variables


def test_paths_are_drawn_as_often_as_their_log_probabilities_say():
    config, overview = configured(gaze_sigmas=[0.05, 0.1]), np.random.default_rng(0).normal(size=(3, 3, 3))
    (actions, log_prob, entropy), _ = searched(config, overview, 20_000, 2)
    paths, first, counts = np.unique(np.hstack(actions[:, :, 0]), axis=0, return_index=True, return_counts=True)
    expected = 20_000 * np.exp(log_prob.sum(0)[first])
    common = expected > 10
    assert common.sum() > 100 and expected[common].max() > 2 * expected[common].min()
    assert scipy.stats.chi2.sf(((counts - expected) ** 2 / expected)[common].sum(), common.sum()) > 0.001
    assert abs(entropy + log_prob.mean()) < 0.02
    assert_close(np.unique(paths[:, :2]), np.float32([1, 3, 5]) / 6)
    assert_close(np.unique(0.03 + 0.47 * paths[:, 2]), np.float32([0.05, 0.1]))


def test_a_fixation_lowers_the_scores_around_it_by_the_distance_in_pixels():
    config, overview = configured(gaze_sigmas=[0.2], fovea_radius_scale=2.0), np.zeros((3, 3, 3))
    flat = jax.tree.map(np.zeros_like, searched(config, overview, 1, 1)[1])
    (actions, log_prob, _), _ = searched(config, overview, 50, 2, variables=flat, sides=(2, 1))
    cells = np.array(list(itertools.product([1 / 6, 1 / 2, 5 / 6], repeat=2)))
    for first, second, found in zip(*np.asarray(actions)[:, :, 0, :2], log_prob[1], strict=True):
        scores = -8 * np.exp(-np.square((np.vstack([second, cells]) - first) * [2, 1]).sum(1) / (2 * 0.4**2))
        assert found == pytest.approx(scores[0] - scipy.special.logsumexp(scores[1:]), abs=1e-4)
    np.testing.assert_allclose(log_prob[0], -np.log(9), atol=1e-5)


def test_two_untrained_eyes_take_turns_and_visit_a_bright_and_a_dark_spot():
    config, overview = configured(num_eyes=2, overview_size=8, gaze_sigmas=[0.05]), np.full((8, 8, 3), 5.0)
    overview[1, 6], overview[5, 2] = 6, 4.1
    weights = jax.tree.map(np.zeros_like, searched(config, overview, 1, 1)[1])
    (actions, *_), _ = searched(config, overview, 1, 1, explore=False, variables=weights)
    assert_close(actions[0, 0, :, :2], np.float32([[6.5, 1.5], [2.5, 5.5]]) / 8)


def test_the_ways_to_stop_have_probabilities_that_sum_to_one():
    logits = np.float32([[2, 0, -1], [0, 4, 0], [9, 0, 0]])[:, None].repeat(3, 1)  # margins of 2, 4 and 9
    uniform = np.float32([[0, 1, 1], [0, 0, 1], [0, 0, 1]])
    taken, log_prob = Stopping().apply({"params": {"rule": np.zeros(2, np.float32)}}, logits, uniform)
    first, second = scipy.special.expit([2 - 3, 4 - 3])
    assert taken.sum(0).tolist() == [1, 2, 3]
    assert_close(np.exp(log_prob), np.array([first, (1 - first) * second, (1 - first) * (1 - second)]))
    assert held(jnp.arange(9).reshape(3, 3), taken).tolist() == [[0, 1, 2], [0, 4, 5], [0, 4, 8]]


def test_the_gaze_and_the_stop_learn_from_rewards_alone():
    def gradients(policy_weight):
        task = SaccadeTask(configured(may_stop=True, gdpo={"policy_weight": policy_weight}))
        batch, variables = (
            task.train_data()[:4].batch(4)[0],
            drawn_weights(jax.eval_shape(task.init, jax.random.key(0))),
        )
        context = bdh.Context(jnp.array(0), jax.random.key(0), True, jnp.arange(4))
        found = jax.jit(jax.grad(lambda variables: task.loss(variables, batch, context).loss))(variables)["params"]
        return [found["encoder"].pop("search"), found.pop("stopping")], found

    (idle, others), (learning, same) = gradients(0), gradients(1)
    assert not any(leaf.any() for leaf in jax.tree.leaves(idle))
    assert all(np.abs(leaf).max() > 0 for leaf in (learning[0]["Dense_0"]["kernel"], learning[1]["rule"]))
    assert_close(same, others)


def test_a_model_that_stops_reports_the_pixels_and_the_answers_that_look_gives():
    task = SaccadeTask(configured(may_stop=True, num_glimpses=4))
    variables, count = drawn_weights(jax.eval_shape(task.init, jax.random.key(0))), len(task.valid_images)
    pictures = [task.valid_images.open(index) for index in range(count)]

    def look(bar):
        variables["params"]["stopping"]["rule"] = np.float32([0, (bar - 3) / 4])
        return type(task._model)(task.config, variables, 0).look(pictures)

    whole = look(1e3)
    margins = np.diff(np.sort(whole.logits)[..., -2:])[..., 0]
    bar = np.mean(np.sort(margins.ravel())[[2 * count, 2 * count + 1]])
    last = np.argmax((margins > bar) | (np.arange(4) == 3), 1)
    stopped = look(bar)
    assert whole.taken.all() and len(set(last)) > 1
    assert stopped.taken.tolist() == (np.arange(4) <= last[:, None]).tolist()
    assert_close(stopped.logits[:, -1], whole.logits[np.arange(count), last])

    batch = jax.tree.map(lambda *rows: np.stack(rows), *(task.valid_images[index] for index in range(count)))
    context = bdh.Context(jnp.array(0), jax.random.key(0), False, jnp.arange(count))
    metrics = jax.jit(lambda: task.loss(variables, batch, context).metrics)()
    assert metrics["pixels_sampled"] == pytest.approx(3 * 3 + 4 * 4 * (last + 1).mean())
    assert metrics["accuracy"] == pytest.approx(np.mean(stopped.logits[:, -1].argmax(-1) == batch["label"]))


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ({"gdpo": {"enabled": False}}, "needs mode.gdpo.enabled"),
        ({"gaze_sigmas": []}, "at least one"),
        ({"may_stop": True, "gaze": "fixed"}, "may_stop needs"),
        ({"may_stop": True, "min_glimpses": 1}, "may_stop cannot serve"),
    ],
)
def test_what_cannot_learn_is_refused(mode, cause):
    with pytest.raises(bdh.Error, match=cause):
        configured(**mode)
