"""Readers for files, tables, workbooks and hub data sets."""
