"""The tests are in unit/, simulation/ and integration/. CONTRIBUTING.md says what goes where."""
