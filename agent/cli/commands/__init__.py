"""One module for each command. Only the module of the command that runs is imported."""
