"""The broker. Nothing here is public: use the `meshmq` package, or the command line."""
