"""Tests that run in one process and start no node, in a folder for each package or layer."""
