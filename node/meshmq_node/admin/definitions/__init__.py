"""A site's definitions as a file, for `meshmq export` and `meshmq apply`.

Start with kinds.py, which lists what a file can hold. exporting.py builds a document from the site,
planning.py turns one into commands, and file_formats.py reads and writes its text.
"""
