"""The state transitions of a race. No other code creates a new state.

A transition takes a Race and returns the next one. `name` is an attempt's, such as `claude.1`.
"""
