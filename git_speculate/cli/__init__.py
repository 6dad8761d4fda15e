"""The command line: commands and terminal views over the Python API."""
