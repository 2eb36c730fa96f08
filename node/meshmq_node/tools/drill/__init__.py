"""The drill: numbered load through faults, and the proof that nothing accepted was lost."""
