"""The `rankd` command.

Each command imports what it needs when it runs, so that `--help` is quick. The commands' docstrings and help texts are
the command reference: docs/generate.py copies them into docs/commands.md.
"""
