"""Games on disk, and policies that are fitted to them."""
