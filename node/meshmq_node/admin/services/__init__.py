"""The management operations that the API, SEMP and files of definitions share."""
