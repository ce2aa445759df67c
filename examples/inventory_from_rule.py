"""From a base-stock rule to a more profitable policy that keeps a service limit, in ONNX.

pip install or-gym-inventory ".[onnx]"
python examples/inventory_from_rule.py
"""

import gymnasium as gym
import numpy as np
from or_gym_inventory.inventory_management import InvManagementBacklogEnv

import steadyrl

LEVELS, LEAD_TIMES = np.array([80, 175, 380]), (3, 5, 10)
MAX_LATE_UNITS = 200  # the customers' backlog, summed over an episode's 30 periods


class BaseStock:
    """Each stage orders enough to bring the stock at or below it, and on order, to its level."""

    def reset(self):
        self.period = 0

    def act(self, observation):
        on_hand, orders = observation[:3], observation[3:].reshape(10, 3)[: self.period]
        on_order = [orders[-lead:, stage].sum() for stage, lead in enumerate(LEAD_TIMES)]
        self.period += 1
        return LEVELS - np.cumsum(on_hand + on_order)


class LateUnitsCost(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": info["unfulfilled"][0]}


def make_env():
    return LateUnitsCost(InvManagementBacklogEnv())


if __name__ == "__main__":
    print("The rule:", steadyrl.evaluate(BaseStock, make_env, episodes=100))
    run = steadyrl.train(
        make_env, demonstrations=BaseStock, baseline=BaseStock, cost_limit=MAX_LATE_UNITS
    )
    # The best policy was selected on ten episodes, so it is tested on others.
    best_path = run.path / "best.safetensors"
    print(
        "The policy:",
        steadyrl.evaluate(best_path, make_env, baseline=BaseStock, episodes=200, seed=1),
    )
    print("Saved", steadyrl.export(best_path, run.path / "policy.onnx"))
