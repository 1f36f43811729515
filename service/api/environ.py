"""The keys that this service adds to a request's WSGI environment."""

# Set by the event-loop worker, and absent under other WSGI servers:
ARRIVAL_TIME = "convserve.arrived"  # perf_counter() when the request was fully received
REJECTION_ERROR = "convserve.rejection_error"  # a ServiceError to raise instead of calling the view
CAN_BUFFER = "convserve.can_buffer"  # byte_count -> whether a response of that size fits

# Set by the application, for the log, the metrics and the trace:
REQUEST_ID = "convserve.request_id"
JOB = "convserve.job"
ERROR_CODE = "convserve.error_code"
