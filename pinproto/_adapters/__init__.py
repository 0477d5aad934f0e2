"""One module per library, imported when one of that library's types is first seen.

Each has `register_types()`, which calls the public `register`, as a third party's plug-in would.
"""
