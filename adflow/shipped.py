"""Where the files that ship beside the code are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent

# The wheel holds tables/ inside the package, since the top-level name is PyTables'. A checkout has it beside.
TABLES_DIR = _PACKAGE / "tables" if (_PACKAGE / "tables").is_dir() else _PACKAGE.parent / "tables"
