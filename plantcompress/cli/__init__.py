"""The command-line interface: one module for each command, which parses arguments and prints results.

A command imports its implementation when it runs, so that `--help` loads neither torch nor pydantic.
"""
