"""Trading, with separate periods for training, validation and a final test.

    pip install gym-anytrading && python examples/trading.py

The env's reward ignores fees, so the return can rise while the account loses value. A wrapper
replaces the reward with the account's log return, and validation profit selects the best policy.
"""

import math

import gymnasium as gym
from gym_anytrading.datasets import STOCKS_GOOGL
from gym_anytrading.envs import StocksEnv

import steadyrl

WINDOW_SIZE = 10
PERIODS = {"training": (WINDOW_SIZE, 1500), "validation": (1500, 1900), "test": (1900, 2335)}


def make_market_env(period="training"):
    return StocksEnv(STOCKS_GOOGL, WINDOW_SIZE, PERIODS[period])


class LogReturnWrapper(gym.Wrapper):
    """Observes relative price changes and the position, because prices are non-stationary."""

    observation_space = gym.spaces.Box(-math.inf, math.inf, (WINDOW_SIZE + 1,))

    def reset(self, *, seed=None, options=None):
        prices, info = self.env.reset(seed=seed)
        self.account_value = info["total_profit"]
        return self.get_observation(prices, info), info

    def step(self, action):
        prices, _, terminated, truncated, info = self.env.step(action)
        log_return = math.log(info["total_profit"] / self.account_value)
        self.account_value = info["total_profit"]
        return self.get_observation(prices, info), log_return, terminated, truncated, info

    def get_observation(self, prices, info):
        return [*(prices[:, 1] / prices[:, 0]), info["position"].value]


if __name__ == "__main__":
    run = steadyrl.train(
        make_market_env,
        wrappers=[LogReturnWrapper],
        eval_env_kwargs={"period": "validation"},
        score_by="info.total_profit",
        steps=200_000,
    )
    policy = steadyrl.load(run.path / "best.safetensors")
    evaluation = steadyrl.evaluate(
        policy, make_market_env, env_kwargs={"period": "test"}, wrappers=[LogReturnWrapper]
    )
    start_index, end_index = PERIODS["test"]
    first_price, last_price = STOCKS_GOOGL["Close"].iloc[[start_index, end_index - 1]]
    observation, _ = LogReturnWrapper(make_market_env("test")).reset()
    print(f"First action in the test period: {policy.act(observation)}")
    print(f"In that period, the price was multiplied by {last_price / first_price:.3f}")
    print(f"In that period, the account was multiplied by {evaluation.info['total_profit']:.3f}")
