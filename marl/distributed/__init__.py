"""Communicators between ranks, and the processes of local ranks."""
