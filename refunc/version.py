"""The version. The build reads it from here."""

VERSION = "0.3.0"
