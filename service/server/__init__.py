"""The gunicorn master, and a worker that serves the Flask application from an event loop."""
