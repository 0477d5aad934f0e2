"""The interface that `_pipeline.side_stream` still uses."""

from .handlers import OwnMethod as OwnMethod
