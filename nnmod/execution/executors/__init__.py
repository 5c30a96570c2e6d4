"""Recorders that collect one device's launches, and turn them into something that replays."""
