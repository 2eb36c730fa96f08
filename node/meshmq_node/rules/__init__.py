"""The workers that run rules: docs/rules.md. Only courier.py does I/O, or reads a clock."""
