"""Runs the command line as `python -m meshmq_node.cli`."""

from meshmq_node.cli import main

if __name__ == "__main__":
    main()
