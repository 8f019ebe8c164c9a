"""The tracer's operations on other libraries' data. Each is imported once a trace meets that."""
