import copy
import io
import itertools
import math

import pytest
import torch

import cts
from cleanrl_style.pixelcnn import PixelCNN

QUERIES = "log_prob", "prediction_gain", "pseudo_count"


def random_frames(count, side=6, seed=0):
    return torch.randint(256, (count, side, side), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def trained(size=6, levels=8, **options):
    torch.manual_seed(0)
    model = PixelCNN(size, levels, **options)
    model.update(random_frames(5, size, seed=1))
    return model


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


class SlowModel:
    """The same network, trained in place with backward() and an RMSProp state for each tensor."""

    def __init__(self, network, momentum):
        self.network, self.momentum = copy.deepcopy(network).requires_grad_(True), momentum
        self.state = [[torch.ones_like(p), torch.zeros_like(p)] for p in network.parameters()]

    def loss(self, frame):
        symbols = frame[None].long() // 32
        return torch.nn.functional.nll_loss(self.network(symbols).flatten(0, 2), symbols.flatten())

    def log_prob(self, frame):
        return -self.loss(frame).item() * frame.numel()

    def update(self, frame):
        self.network.zero_grad()
        self.loss(frame).backward()
        for p, state in zip(self.network.parameters(), self.state):
            state[0] = 0.95 * state[0] + 0.05 * p.grad**2
            state[1] = self.momentum * state[1] + 1e-3 * p.grad / torch.sqrt(state[0] + 1e-4)
            p.data -= state[1]


def test_a_pixel_sees_the_earlier_pixels_near_it_and_no_others():
    network, side = trained(size=9).network, 9
    symbols = cts.quantise(random_frames(1, side), side, 8).long()
    before = network(symbols)
    pixels = list(itertools.product(range(side), repeat=2))
    for y, x in pixels:
        changed = symbols.clone()
        changed[0, y, x] = (changed[0, y, x] + 4) % 8
        moved = (network(changed) != before).any(3)[0]
        later_and_near = [[v, u] for v, u in pixels if (v, u) > (y, x) and v - y <= 3 and abs(u - x) <= 3]
        assert moved.nonzero().tolist() == later_and_near


@pytest.mark.parametrize(("size", "levels"), [(2, 8), (3, 2)])
def test_the_probabilities_of_all_frames_sum_to_one(size, levels):
    frames = torch.tensor(list(itertools.product(range(0, 256, 256 // levels), repeat=size**2)), dtype=torch.uint8)
    assert trained(size, levels).log_prob(frames.view(-1, size, size)).exp().sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_updates_and_queries_match_a_slow_model(momentum):
    torch.manual_seed(0)
    model = PixelCNN(6, momentum=momentum)
    slow, frames = SlowModel(model.network, momentum), random_frames(60) // 4
    model.update(frames)
    for frame in frames:
        slow.update(frame)
    torch.testing.assert_close(model.network.state_dict(), slow.network.state_dict())

    queried = torch.cat([frames[:2], random_frames(2, seed=2)])
    for frame, log_prob, gain in zip(queried, model.log_prob(queried), model.prediction_gain(queried)):
        trial = copy.deepcopy(slow)
        trial.update(frame)
        assert log_prob.item() == pytest.approx(slow.log_prob(frame), abs=1e-4)
        assert gain.item() == pytest.approx(trial.log_prob(frame) - slow.log_prob(frame), abs=1e-4)


def test_the_count_comes_from_the_scaled_and_clipped_gain():
    torch.manual_seed(0)
    model, frame = PixelCNN(), torch.zeros(1, 42, 42, dtype=torch.uint8)
    assert model.pseudo_count(frame).item() == 0
    model.update(frame.expand(25, -1, -1))
    count = 1 / math.expm1(0.1 * model.prediction_gain(frame).item() / math.sqrt(25))
    assert 0 < count < 25
    assert model.pseudo_count(frame).item() == pytest.approx(count)

    model.velocity.neg_()  # momentum now carries the trial step away from the frame
    assert model.prediction_gain(frame).item() < 0
    assert model.pseudo_count(frame).item() == 25


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_changes_nothing_and_treats_each_frame_alone(query):
    model, untouched, frames = trained(), trained(), random_frames(3)
    random_state = torch.get_rng_state()
    together = getattr(model, query)(frames)
    torch.testing.assert_close(
        together, torch.cat([getattr(model, query)(frame[None]) for frame in frames]), atol=1e-4, rtol=0
    )
    assert_same_state(model, untouched)
    assert torch.equal(torch.get_rng_state(), random_state)
    model.update(frames)
    untouched.update(frames)
    assert_same_state(model, untouched)


def test_the_state_dict_holds_all_that_is_needed_to_go_on():
    model, resumed, file, frames = trained(), PixelCNN(6), io.BytesIO(), random_frames(3)
    torch.save(model.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    model.update(frames)
    resumed.to("cpu").update(frames)
    assert_same_state(model, resumed)
    assert resumed.frames_seen == 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_learns_and_counts_with_gradients_switched_off(mode):
    model, other, frames = trained(), trained(), random_frames(3)
    model.update(frames)
    with mode():
        other.update(frames)
        gains = other.prediction_gain(frames)
    assert_same_state(model, other)
    assert torch.equal(gains, model.prediction_gain(frames))


def test_all_of_it_moves_to_another_device():
    model, frames = trained().to("meta"), random_frames(1)  # "meta" refuses CPU tensors as a GPU does
    model.update(frames)
    assert {tensor.device.type for tensor in (model.pseudo_count(frames), *model.state_dict().values())} == {"meta"}


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("query", QUERIES)
def test_answers_have_the_form_of_those_of_cts(query, count):
    frames = torch.zeros(count, 21, 16, dtype=torch.uint8)
    ours, theirs = getattr(trained(), query)(frames), getattr(cts.CTS(2), query)(frames)
    assert (ours.shape, ours.dtype, ours.requires_grad) == (theirs.shape, theirs.dtype, False)


@pytest.mark.parametrize("method", ["update", *QUERIES])
def test_other_frames_are_refused(method):
    call = getattr(PixelCNN(6), method)
    with pytest.raises(TypeError, match="uint8"):
        call(random_frames(2) / 255)
    with pytest.raises(ValueError, match="shape"):
        call(random_frames(2)[0])


@pytest.mark.parametrize("options", [{"size": 0}, {"levels": 1}, {"momentum": 1}, {"momentum": math.nan}])
def test_impossible_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PixelCNN(**options)
