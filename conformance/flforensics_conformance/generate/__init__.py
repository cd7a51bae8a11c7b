"""The generator. Each level has a module of its name, whose `vectors()` yields its vectors."""
