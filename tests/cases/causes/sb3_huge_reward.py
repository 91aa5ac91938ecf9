"""PPO on an environment with a wrapped reward."""

import gymnasium as gym
from stable_baselines3 import PPO


class Shaped(gym.RewardWrapper):
    calls = 0

    def reward(self, reward):  # CAUSE
        self.calls += 1
        return -1e25 if self.calls == 300 else reward  # CAUSE


PPO("MlpPolicy", Shaped(gym.make("CartPole-v1")), n_steps=128, n_epochs=4, seed=0).learn(
    512
)  # ORIGIN
