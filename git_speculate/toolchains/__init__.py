"""The host's programs, dependencies and caches that are lent to sandboxes."""
