"""MQTT 3.1, 3.1.1 and 5, as docs/mqtt.md describes them. Nothing here does I/O."""
