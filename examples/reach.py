"""A robot arm with a sparse goal reward. SAC enables hindsight experience replay automatically.

pip install ".[onnx]" gymnasium-robotics "mujoco<3.12" && python examples/reach.py
"""

import steadyrl

if __name__ == "__main__":
    run = steadyrl.train(
        "gymnasium_robotics:FetchReach-v4", algo="sac", steps=15_000, score_by="success_rate"
    )
    print(f"Exported  {steadyrl.export(run, run.path / 'policy.onnx')}")
    print(f"Success rate on new goals: {steadyrl.evaluate(run, episodes=100, seed=1).success_rate}")
