"""Small modules that every layer may use: settings, logs, memory, selectors and mappings."""
