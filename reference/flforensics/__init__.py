"""The reference implementation of the FL-Forensics evidence protocol; see `spec/`."""

__version__ = "0.1.0"
TOOL = f"fl-forensics {__version__}"
