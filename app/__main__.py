"""`python -m app`, which is the `evalr-server` command."""

from app.cli import main

main()
