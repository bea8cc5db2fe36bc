"""An example artifactr application, and `evalr-server demo`, which runs it against the service."""
