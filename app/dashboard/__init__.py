"""The dashboard at `/`: a static single-page application that uses the public API."""
