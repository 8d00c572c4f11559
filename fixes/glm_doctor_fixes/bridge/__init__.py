"""Make code that was written for other releases of the libraries work, inside a running process.

It applies `libraries/replacements.py`, and only where the code would fail or be ignored. It imports no ML library.
"""

from .install import bridge_libraries
