"""Collecting episodes, their batch and their metrics, and evaluation."""
