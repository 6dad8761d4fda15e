"""The agent protocol, and an adapter for each supported CLI."""
