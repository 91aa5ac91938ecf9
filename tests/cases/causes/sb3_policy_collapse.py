"""PPO with a bold learning rate."""

from stable_baselines3 import PPO

PPO("MlpPolicy", "CartPole-v1", learning_rate=0.5, n_steps=128, n_epochs=8, seed=0).learn(1024)
