"""`loss-head run`: starts an unedited program, and patches each library when the program uses it."""

from .launch import enclosing_options, environment, execute
from .libraries import LIBRARIES, Library, on_import

__all__ = ["LIBRARIES", "Library", "enclosing_options", "environment", "execute", "on_import"]
