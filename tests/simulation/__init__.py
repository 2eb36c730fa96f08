"""Tests that run whole sites in the deterministic simulator, which is in tests/simulator."""
