"""Workspaces: a commit's files in a sandbox, and the extraction of the changes made to them."""
