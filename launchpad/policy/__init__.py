"""Decides what follows a failed attempt, from a replayable state. No I/O, clock or asyncio."""
