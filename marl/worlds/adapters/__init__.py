"""From each style of env to the tick format."""
