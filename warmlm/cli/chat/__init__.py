"""The chat of `warmlm run`: a session, its slash commands, the line editor, and images named by their paths."""
