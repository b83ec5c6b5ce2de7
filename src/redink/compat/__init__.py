"""Other tools' conventions."""
