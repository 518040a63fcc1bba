"""PPO, A2C and DQN, and the one gradient step that they share."""
