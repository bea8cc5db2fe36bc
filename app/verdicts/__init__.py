"""Verdicts that judges gave on turns and threads, and their write-back to the application."""
