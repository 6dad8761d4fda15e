"""The operations behind the API and the commands."""
