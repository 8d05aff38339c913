"""Reads the leaks that a project has accepted, from `[tool.unleak]` in its pyproject.toml."""

import tomllib
from pathlib import Path


class BadSettings(ValueError):
    pass


def fingerprints(folder: Path) -> frozenset[str]:
    """The `ignore` list of the nearest pyproject.toml, in `folder` or above it, that has a `[tool.unleak]` table."""
    for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        try:
            content = path.read_bytes()
        except OSError:
            continue
        if b"unleak" in content and (table := _table(path, content)) is not None:
            return _ignored(path, table)
    return frozenset()


def _table(path: Path, content: bytes) -> object:
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except ValueError as error:
        raise BadSettings(f"cannot read {path}: {error}") from None
    return tools.get("unleak") if isinstance(tools, dict) else None


def _ignored(path: Path, table: object) -> frozenset[str]:
    if not isinstance(table, dict) or table.keys() - {"ignore"}:
        raise BadSettings(f"{path}: [tool.unleak] has only one setting, `ignore`")
    ignored = table.get("ignore", [])
    if not isinstance(ignored, list) or not all(isinstance(item, str) for item in ignored):
        raise BadSettings(f'{path}: `ignore` in [tool.unleak] must be a list of fingerprints, such as ["3f2a9c1e"]')
    return frozenset(ignored)
