"""Commands that send, receive and trace messages. Start at publish.py and consume.py."""
