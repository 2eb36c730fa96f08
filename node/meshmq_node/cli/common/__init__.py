"""What commands of several subjects share: options, prompts, parsers and the event loop."""
