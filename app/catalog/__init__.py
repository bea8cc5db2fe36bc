"""The feedback and artifact types that applications register."""
