"""The one owner of the run folder's format. docs/run-folder.md describes it."""
