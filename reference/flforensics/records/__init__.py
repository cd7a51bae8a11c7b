"""What the parties sign and store, and the checks on it that more than one of them makes."""
