"""How much a player can be exploited: its best response, searched exactly or learned."""
