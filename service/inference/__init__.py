"""Models, batching and scheduling, shared by the native API, /v2 and the command line."""
