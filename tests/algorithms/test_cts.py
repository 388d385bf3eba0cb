import copy
import itertools
import json
import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from support import ROOT

import cts
from rainbow_atari import make_env


def slow_symbols(frame, size, levels):
    """Blow the frame up until both grids fit it, and average in whole numbers."""
    height, width = frame.shape
    rows = frame.astype(np.int64).repeat(size, 0).reshape(size, height, width).sum(1)
    return rows.repeat(size, 1).reshape(size, size, width).sum(2) * levels // (256 * height * width)


class SlowCTS:
    """One pixel and one node at a time, in Python numbers."""

    def __init__(self, size, levels):
        self.size, self.levels, self.t = size, levels, 0
        self.counts, self.stay = defaultdict(int), defaultdict(lambda: 0.5)

    def walk(self, frame, learn):
        symbols, log_prob = slow_symbols(frame, self.size, self.levels).tolist(), 0.0
        for y, x in itertools.product(range(self.size), repeat=2):
            places = (y, x - 1), (y - 1, x), (y - 1, x - 1), (y - 1, x + 1)
            context = tuple(symbols[i][j] if i >= 0 and 0 <= j < self.size else 0 for i, j in places)
            p = None
            for depth in (4, 3, 2, 1, 0):
                node = y, x, context[:depth]
                e = (self.counts[node, symbols[y][x]] + 1 / self.levels) / (self.counts[node, "all"] + 1)
                p = e if depth == 4 else self.stay[node] * e + (1 - self.stay[node]) * p
                if learn:
                    alpha = 1 / (self.t + 2)
                    self.stay[node] = alpha + (1 - 2 * alpha) * self.stay[node] * e / p
                    self.counts[node, symbols[y][x]] += 1
                    self.counts[node, "all"] += 1
            log_prob += math.log(p)
        self.t += learn
        return log_prob

    def query(self, frame):
        twin = copy.copy(self)
        twin.counts, twin.stay = self.counts.copy(), self.stay.copy()
        before, after = twin.walk(frame, learn=True), twin.walk(frame, learn=False)
        return before, after - before, min(self.t, -math.expm1(after) / math.expm1(after - before))


def queries(model, frames):
    return torch.stack([model.log_prob(frames), model.prediction_gain(frames), model.pseudo_count(frames)], 1)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.fixture(scope="module")
def frames():
    env, rng = make_env("Seaquest"), np.random.default_rng(0)
    env.reset(seed=0)
    return torch.from_numpy(np.stack([env.step(rng.integers(18))[0][-1] for _ in range(160)])[::10])


def test_matches_the_reference_case():
    case = json.loads((ROOT / "tests/data/cts_case.json").read_text())
    updates, asked = (torch.tensor(case[name], dtype=torch.uint8) for name in ("updates", "queries"))
    model, done = cts.CTS(case["size"], case["levels"]), 0
    for expected in case["expected"]:
        model.update(updates[done : expected["after_updates"]])
        done = expected["after_updates"]
        for name in "log_prob", "prediction_gain", "pseudo_count":
            np.testing.assert_allclose(getattr(model, name)(asked), expected[name], rtol=1e-9)


@pytest.mark.parametrize("size, levels", [(42, 8), (10, 3)])
def test_matches_a_per_pixel_version_on_real_frames(frames, size, levels):
    model, slow = cts.CTS(size, levels), SlowCTS(size, levels)
    for batch in frames[:12].split(6):
        model.update(batch)
    for frame in frames[:12].numpy():
        slow.walk(frame, learn=True)
    expected = [slow.query(frame) for frame in frames[10:].numpy()]
    np.testing.assert_allclose(queries(model, frames[10:]), expected, rtol=1e-9)


@pytest.mark.parametrize("shape", [(84, 84), (126, 126), (210, 160), (42, 42), (5, 100), (1, 1)])
def test_any_frame_size_is_averaged_by_area(shape):
    plain = torch.tensor([0, 31, 32, 96, 255], dtype=torch.uint8).view(-1, 1, 1).expand(-1, *shape)  # on the boundaries
    batch = torch.cat([noise(3, *shape), plain])
    for levels in 5, 8, 256:
        expected = [slow_symbols(frame, 42, levels) for frame in batch.numpy()]
        np.testing.assert_array_equal(cts.quantise(batch, 42, levels), expected)


def test_probabilities_of_all_frames_sum_to_one():
    model = cts.CTS(size=3, levels=2)
    model.update(noise(30, 3, 3))
    every = torch.tensor(list(itertools.product([0, 255], repeat=9)), dtype=torch.uint8).view(-1, 3, 3)
    assert model.log_prob(every).exp().sum().item() == pytest.approx(1, abs=1e-12)


def test_gain_is_what_an_update_does_to_a_copy(frames):
    model = cts.CTS(14)
    model.update(frames[:8])
    for frame, gain in zip(frames[6:].split(1), model.prediction_gain(frames[6:])):
        twin = copy.deepcopy(model)
        twin.update(frame)
        assert (twin.log_prob(frame) - model.log_prob(frame)).item() == pytest.approx(gain.item(), rel=1e-9)


def test_a_batch_is_its_frames_in_order_and_a_query_changes_nothing(frames):
    batched, single = cts.CTS(14), cts.CTS(14)
    batch = frames[[0, 1, 1, 5, 0, 9]]
    batched.update(batch)
    for frame in batch.split(1):
        queries(single, frames)
        single.update(frame)
    torch.testing.assert_close(batched.state_dict(), single.state_dict(), rtol=0, atol=0)


def test_the_path_that_a_gpu_takes_skips_no_pixel(frames):
    model = cts.CTS(14)
    model.update(frames[:8])
    every_pixel = model._predict(*(index.transpose(0, 1) for index in model._paths(frames))).sum(2)
    torch.testing.assert_close(every_pixel.T, queries(model, frames)[:, :2], rtol=1e-12, atol=0)


def test_state_dict_holds_the_whole_model(frames, tmp_path):
    model, loaded = cts.CTS(8), cts.CTS(8)
    model.update(frames[:8])
    torch.save(model.state_dict(), tmp_path / "cts.pt")
    loaded.load_state_dict(torch.load(tmp_path / "cts.pt"))
    for each in model, loaded:
        each.update(frames[8:])
    assert torch.equal(queries(model, frames), queries(loaded, frames))
    assert sum(buffer.nbytes for buffer in model.buffers()) == cts.CTS.table_bytes(8, 8) + 8


def test_counts_go_on_past_float32(frames):
    model = cts.CTS(2, 2)
    model.totals += 2**24
    model.update(frames[:1])
    assert model.totals.max() == 2**24 + 1


def test_count_limits():
    log_prob, gain = torch.tensor([[-1e4, -1e4, -1e4, -1e4, math.log(0.25)], [0, -1, 1e-9, 5e3, math.log(2)]]).double()
    np.testing.assert_allclose(cts.count_from_gain(log_prob, gain, torch.tensor(7.0)), [7, 7, 7, 0, 0.5], rtol=1e-6)


def test_each_pixels_gain_is_its_term_of_the_whole(frames):
    model = cts.CTS(14)
    blank = torch.zeros(1, 14, 14, dtype=torch.uint8)
    model.update(blank.repeat(20, 1, 1))
    dot = blank.clone()
    dot[0, 3, 9] = 255
    gains = model.pixel_gains(torch.cat([blank, dot]))
    torch.testing.assert_close(gains.sum((1, 2)), model.prediction_gain(torch.cat([blank, dot])))
    changed = (gains[1] != gains[0]).nonzero().tolist()
    assert changed == [[3, 9], [3, 10], [4, 8], [4, 9], [4, 10]] and gains[1].argmax() == 3 * 14 + 9


def test_frames_of_only_0_and_1_are_refused_and_channel_cts_takes_them():
    images = torch.rand(6, 5, 5, 3) < 0.3
    with pytest.raises(ValueError, match="only 0 and 1"):
        cts.CTS(5).update(images[..., 0].byte())
    by_channel, by_grey = cts.ChannelCTS(5, 4), cts.CTS(5, 4)
    grey = torch.zeros(6, 5, 5, dtype=torch.uint8)
    for channel in range(3):
        grey[images[..., channel]] = 64 * (channel + 1)
    by_channel.update(images.float())
    by_grey.update(grey)
    assert torch.equal(queries(by_channel, images), queries(by_grey, grey))


def test_runs_on_the_device_it_is_moved_to():
    model = cts.CTS(4).to("meta")
    model.update(noise(2, 8, 8))
    assert model.pseudo_count(noise(3, 9, 9)).is_meta


@pytest.mark.parametrize(
    "bad", [torch.rand(1, 8, 8), noise(8, 8), noise(1, 8, 8, 3), noise(1, 0, 8), np.zeros((1, 8, 8))]
)
@pytest.mark.parametrize("method", ["update", "log_prob", "prediction_gain", "pseudo_count"])
def test_refuses_other_input(method, bad):
    with pytest.raises((TypeError, ValueError), match="frames must be"):
        getattr(cts.CTS(4), method)(bad)
