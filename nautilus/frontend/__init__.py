"""The front end: capture through Dynamo and AOTAutograd, and lifting of ATen to the algebra."""

from nautilus.frontend.tracing import Argument, Returned, Traced, trace

__all__ = ["Argument", "Returned", "Traced", "trace"]
