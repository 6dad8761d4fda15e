"""Race storage: state, notes and branches in git, and files that are local to one clone."""
