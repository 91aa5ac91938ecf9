"""PPO with state-dependent exploration and bold settings."""

from stable_baselines3 import PPO

settings = {"use_sde": True, "learning_rate": 3.0, "ent_coef": 1.0, "n_steps": 256, "seed": 0}
PPO("MlpPolicy", "MountainCarContinuous-v0", **settings).learn(1024)  # ORIGIN
