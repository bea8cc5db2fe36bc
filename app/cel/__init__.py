"""CEL expressions, evaluated in child processes under limits on time and memory."""
