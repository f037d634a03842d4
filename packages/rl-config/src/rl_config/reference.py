"""The table of all keys. `python -m rl_config.reference FILE` rewrites it at the end of a Markdown file."""

import dataclasses
import sys
from pathlib import Path

from rl_config.keys import Setting, is_section, walk
from rl_config.values import describe, describe_bounds, show

MARKER = "<!-- The rest is generated: ./run python -m rl_config.reference docs/configuration.md -->"


def with_reference(page: str) -> str:
    """The page with everything after `MARKER` written anew."""
    lines = [page.partition(MARKER)[0] + MARKER]
    for key, setting in walk():
        if "." not in key:
            lines += ["", f"### {key}", "", setting.help, "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        elif not is_section(setting.hint):
            lines.append(_row(key, setting))
    return "\n".join(lines) + "\n"


def _row(key: str, setting: Setting) -> str:
    kind = ", ".join(filter(None, [describe(setting.hint), describe_bounds(setting)]))
    default = "required" if setting.default() is dataclasses.MISSING else f"`{show(setting.default())}`"
    return f"| `{key}` | {kind} | {default} | {setting.help} |"


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(with_reference(file.read_text(encoding="utf-8")), encoding="utf-8")
