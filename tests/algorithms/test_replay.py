import numpy as np
import pytest
import torch
from scipy import stats
from support import CPU

GAMMA = 0.9
PIXEL = np.zeros((4, 1, 1), np.uint8)


def numbered(numbers):
    """A state whose frames carry their numbers, away from any symmetry of the frame."""
    state = np.zeros((4, 84, 84), np.uint8)
    state[:, 3, 70], state[:, 80, 1] = np.divmod(numbers, 256)
    return state


def numbers_of(state):
    return (state[:, 3, 70].long() * 256 + state[:, 80, 1]).tolist()


def experience(steps, rng):
    """Steps of games as short as one step, with lost lives, game overs and cuts."""
    frame, stack = 1, [1] * 4
    for _ in range(steps):
        frame += 1
        event = rng.choice(["", "life", "over", "cut"], p=[0.76, 0.08, 0.08, 0.08])
        after = [*stack[1:], frame]
        yield stack, int(rng.integers(18)), rng.normal(), after, event in ("life", "over"), event == "cut"
        stack = [frame := frame + 1] * 4 if event in ("over", "cut") else after


def whole_transitions(history, n_step, capacity):
    """Every complete transition among the last `capacity` steps, by the frames of its state."""
    result = {}
    for start in range(max(0, len(history) - capacity), len(history)):
        total = 0.0
        for k, (_, _, reward, after, terminal, cut) in enumerate(history[start : start + n_step], 1):
            total += GAMMA ** (k - 1) * reward
            if terminal or cut or k == n_step:
                result[tuple(history[start][0])] = history[start][1], total, 0 if terminal else GAMMA**k, after
                break
    return result


@pytest.fixture
def filled(script, monkeypatch):
    """Makes replays of one-pixel frames, as 20,000 real ones would take a while."""
    fields = [
        (name, "u1", PIXEL.shape) if "obs" in name else (name, kind) for name, kind, *_ in script.Replay.RECORD.descr
    ]
    monkeypatch.setattr(script.Replay, "RECORD", np.dtype(fields))
    monkeypatch.setattr(script, "SIDE", 1)

    def make(capacity, steps, alpha=0.5):
        replay = script.Replay(capacity, 1, GAMMA, alpha, CPU)
        for _ in range(steps):
            replay.add(PIXEL, 0, 0.0, PIXEL, False, False)
        return replay

    return make


@pytest.mark.parametrize("n_step, capacity", [(1, 1), (1, 7), (3, 3), (4, 13), (20, 23)])
def test_replay_equals_a_list_of_whole_transitions(script, n_step, capacity):
    rng, replay, history = np.random.default_rng(n_step), script.Replay(capacity, n_step, GAMMA, 0.5, CPU), []
    for step in experience(100, rng):
        history.append(step)
        replay.add(numbered(step[0]), step[1], step[2], numbered(step[3]), *step[4:])
        expected, seen = whole_transitions(history, n_step, capacity), set()
        assert np.count_nonzero(replay.priorities) == len(expected)
        while len(seen) < len(expected):
            for obs, action, reward, discount, next_obs, weight in zip(*replay.sample(16, 1.0, rng)[1]):
                seen.add(key := tuple(numbers_of(obs)))
                assert (action.item(), reward.item(), discount.item()) == pytest.approx(expected[key][:3], abs=1e-6)
                assert numbers_of(next_obs) == expected[key][3] and weight == 1


@pytest.mark.parametrize("capacity, steps", [(1, 1), (5, 3), (255, 255), (256, 300), (257, 257), (1000, 700)])
def test_sampling_follows_the_priorities_at_any_capacity(filled, capacity, steps):
    rng, replay, size = np.random.default_rng(0), filled(capacity, steps), min(capacity, steps)
    errors = rng.uniform(0.1, 10, size)
    replay.update_priorities(np.arange(size), errors)
    slots, batch = replay.sample(20_000, 0.7, rng)
    chance = errors**0.5 / (errors**0.5).sum()
    assert slots.max() == size - 1
    assert size == 1 or stats.chisquare(np.bincount(slots), chance * len(slots)).pvalue > 1e-3
    importance = (size * chance[slots]) ** -0.7
    np.testing.assert_allclose(batch.weights, importance / importance.max(), rtol=1e-6)


@pytest.mark.parametrize("draw", [0.0, np.nextafter(1.0, 0)])
def test_the_extreme_draws_find_written_slots(filled, draw):
    class Fixed:
        def random(self, shape):
            return np.full(shape, draw)

    rng, replay = np.random.default_rng(0), filled(2000, 700)
    for _ in range(50):
        replay.update_priorities(np.arange(700), 10 ** rng.uniform(-12, 12, 700))
        replay.priorities[:300] = 0
        assert 300 <= replay.sample(1, 1.0, Fixed())[0][0] < 700


def test_priorities_have_a_floor_and_new_ones_the_largest_so_far(filled):
    replay = filled(8, 3)
    replay.update_priorities(np.array([0, 1]), np.array([-1e-8, 9], np.float32))
    replay.update_priorities(np.array([1]), np.array([4], np.float32))
    replay.add(PIXEL, 0, 0.0, PIXEL, False, False)
    np.testing.assert_allclose(replay.priorities[:5], [1e-3, 2, 1, 3, 0])


def test_without_priorities_sampling_is_uniform(filled):
    replay = filled(8, 4, alpha=0.0)
    replay.update_priorities(np.arange(4), np.array([0, 1, 2, 100.0]))
    assert replay.priorities[:5].tolist() == [1, 1, 1, 1, 0]
    assert (replay.sample(8, 0.4, np.random.default_rng(0))[1].weights == 1).all()


def test_any_pixels_come_back_whole_and_channels_last(script):
    rng, replay = np.random.default_rng(0), script.Replay(5, 1, GAMMA, 0.5, CPU)
    states = rng.integers(256, size=(5, 2, 4, 84, 84), dtype=np.uint8)
    for obs, next_obs in states:
        replay.add(obs, 0, 0.0, next_obs, False, False)
    for size in 1, 4, 9:
        slots, batch = replay.sample(size, 1.0, rng)
        np.testing.assert_array_equal(torch.stack([batch.obs, batch.next_obs], 1), states[slots])
        assert batch.obs.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("capacity", [7, 300])
def test_a_restored_replay_goes_on_as_the_saved_one_does(script, capacity, tmp_path):
    rng = np.random.default_rng(0)
    saved, restored = (script.Replay(capacity, 3, GAMMA, 0.5, CPU) for _ in range(2))
    steps = [(numbered(s[0]), s[1], s[2], numbered(s[3]), *s[4:]) for s in experience(40, rng)]
    game_end = next(t for t, (*_, cut) in enumerate(steps, 1) if cut and t > 10)
    for step in steps[:game_end]:
        saved.add(*step)
    saved.update_priorities(np.arange(3), np.array([0.1, 25, 2]))
    torch.save(saved.state_dict(), tmp_path / "replay.pt")
    restored.load_state_dict(torch.load(tmp_path / "replay.pt"))
    for replay in saved, restored:
        for step in steps[game_end : game_end + 4]:
            replay.add(*step)
    torch.testing.assert_close(*(replay.sample(64, 0.5, np.random.default_rng(1)) for replay in (saved, restored)))
