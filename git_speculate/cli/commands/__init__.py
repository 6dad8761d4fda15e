"""The commands. Each function's docstring is its help text and its man page.

Every invocation imports all of these modules, so whatever only some commands need is `lazy`.
"""
