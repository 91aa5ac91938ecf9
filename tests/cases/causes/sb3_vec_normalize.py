"""PPO on four normalised environments."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


class Glitch(gym.Wrapper):
    def __init__(self, index):
        super().__init__(gym.make("Pendulum-v1"))
        self.index, self.calls = index, 0

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.calls += 1
        if self.index == 2 and self.calls == 50:
            obs[1] = np.inf
        return obs, *rest  # ORIGIN


env = VecNormalize(DummyVecEnv([lambda i=i: Glitch(i) for i in range(4)]))
try:
    PPO("MlpPolicy", env, n_steps=32, n_epochs=1, seed=0).learn(512)
finally:
    print("running mean:", env.obs_rms.mean)
