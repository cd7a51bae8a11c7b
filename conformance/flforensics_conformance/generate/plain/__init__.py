"""Plain transcriptions of the specification and its RFCs. They share no code with the reference."""
