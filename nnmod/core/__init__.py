"""Modules, containers and criterions, and the machinery that runs them."""
