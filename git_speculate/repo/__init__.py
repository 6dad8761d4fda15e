"""The user's repository: git processes, objects, refs, worktrees and merges."""
