"""Tests with real processes, sockets, disks and clients, in a folder for each part of the code."""
