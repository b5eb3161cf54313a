"""`suffix` and `recycle`: guesses from earlier text, which need no model."""
