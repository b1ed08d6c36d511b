"""Guesses at the next tokens. The engine verifies them, so a drafter can change only the speed."""
