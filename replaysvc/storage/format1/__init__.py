"""Reads the folders of format 1, which had a file for each chunk. Nothing writes that format."""
