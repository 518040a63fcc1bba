"""Who plays whom, who won, and how strong a player is."""
