"""Where drafts come from, and the choice among them. Loads no numba by itself."""

SOURCES = ("drafter", "context", "history", "prediction")
DRAFTER, CONTEXT, HISTORY, PREDICTION = range(len(SOURCES))

NO_TOKEN = -1
