"""Functions of other MoE libraries, with their names, arguments and results.

Each module is named after the library that it stands in for, so only an import changes.
"""
