"""The functions that apply each command of the log to the state."""
