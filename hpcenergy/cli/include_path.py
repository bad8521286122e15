"""hpcenergy include-path."""

from hpcenergy.system.native_paths import native_path


def include_path() -> None:
    """Print the folder of hpcenergy.h and hpcenergy.f90."""
    print(native_path("include"))
