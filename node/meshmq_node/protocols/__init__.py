"""The protocols that clients speak. Each talks only to the gateway, never to another."""
