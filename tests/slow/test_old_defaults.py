from rainbow_atari import Args
from results.probe import OLD, probe


def test_the_choices_of_format_1_fail_the_test_of_learning():
    network = {"channels": (16, 32), "kernels": (8, 4), "strides": (4, 2), "hidden_units": 96, "cuda": False}
    assert probe(Args(**network, **OLD), updates=1_000)["auc"] < 0.8
