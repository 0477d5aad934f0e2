"""The name that the old loader imports."""

from .uploader import Uploader as Uploader
