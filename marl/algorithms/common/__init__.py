"""What the algorithms' learners share: losses, critics, replay and the one gradient step."""
