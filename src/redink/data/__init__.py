"""Reading task files, folders and Hub data sets, and telling their formats apart."""

from redink.data.loading import load_tasks

__all__ = ["load_tasks"]
