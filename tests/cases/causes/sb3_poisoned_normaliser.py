"""PPO with normalised observations."""

import gymnasium as gym
from stable_baselines3 import PPO


class Sensor(gym.ObservationWrapper):
    calls = 0

    def observation(self, obs):
        self.calls += 1
        if self.calls == 200:
            obs[2] = 1e30
        return obs


env = gym.wrappers.NormalizeObservation(Sensor(gym.make("CartPole-v1")))
PPO("MlpPolicy", env, n_steps=128, n_epochs=2, seed=0).learn(512)
