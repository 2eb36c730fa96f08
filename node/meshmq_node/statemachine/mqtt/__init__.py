"""The part of the replicated state that MQTT needs: sessions, wills and retained messages."""
