"""Carry out the plan in README.md, by the rules of the study on small tasks. It goes on where it stopped.

python -m results.exploration.study --tasks acrobot frozen_lake    # one run at a time; start one for each core
"""

from pathlib import Path

from cleanrl_style.tuned import TUNED
from results.small_tasks.study import CONSTANTS, SmallStudy, Task, command

THESIS_POWER = CONSTANTS["dqn_states"][1]
TIES = "dqn_states", "dqn_shuffled", "dqn_reversed"  # β rises with the count, is blind to it, or falls with it


def tuned_task(title: str, env_id: str, evaluation_games: int = 30) -> Task:
    return Task(title, env_id, int(TUNED[env_id]["total_timesteps"]), (201, 202, 203), evaluation_games)


SPARSE = {
    "acrobot": tuned_task("Acrobot", "Acrobot-v1"),
    "mountain_car": tuned_task("MountainCar", "MountainCar-v0"),
    "frozen_lake": tuned_task("FrozenLake8x8", "FrozenLake8x8-v1", 300),
}


class ExplorationStudy(SmallStudy):
    name = Path(__file__).parent.name
    tasks = SPARSE | {"cartpole": tuned_task("CartPole", "CartPole-v1")}
    test_seeds = range(21, 31)
    tuned_dqn = True

    def methods(self) -> list[str]:
        return ["dqn", "dqn_fixed_beta", *(TIES if self.task in SPARSE else ())]

    def tested(self) -> list[tuple[str, int | None]]:
        at_thesis_kappa = [(method, THESIS_POWER) for method in self.methods() if method in TIES]
        return list(dict.fromkeys([*super().tested(), *at_thesis_kappa]))


if __name__ == "__main__":
    command(ExplorationStudy)
