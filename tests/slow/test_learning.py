"""That the default pixels, first weights and optimiser learn from real Breakout frames."""

from rainbow_atari import Args
from results.defaults.probe import OLD, probe

SMALL_NETWORK = {"channels": (16, 32), "kernels": (8, 4), "strides": (4, 2), "hidden_units": 96, "cuda": False}


def test_the_defaults_learn_to_see_a_life_being_lost():
    """Chance is 0.5."""
    assert probe(Args(**SMALL_NETWORK), updates=1_000)["auc"] > 0.8


def test_hessel_et_als_choices_do_not():
    assert probe(Args(**SMALL_NETWORK, **OLD), updates=1_000)["auc"] < 0.8
