"""Networks, action distributions, scripted players and the store."""
