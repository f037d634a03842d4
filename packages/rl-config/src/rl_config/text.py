"""Text as editors, spreadsheets and shells save it."""

import json
import logging
import re

from rl_config.errors import ConfigError

log = logging.getLogger(__name__)

# UTF-8's commonest sequences, and the long runs of other scripts. Windows-1252 would turn either into nonsense.
_NOT_WESTERN = re.compile(rb"\A\xef\xbb\xbf|[\xc2-\xc5\xce\xcf][\x80-\xbf]|\xe2[\x80-\xbf]{2}|[\x80-\x9f\xa1-\xff]{4}")
_UNDEFINED = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")


def decode(data: bytes, name: object) -> str:
    """Unicode or Windows-1252, with each line end as a line feed. `name` says in messages what it is."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        if not encoding.startswith("utf-8") or _NOT_WESTERN.search(data) or _UNDEFINED.search(data):
            raise ConfigError(
                f"{name}, line {line}: not UTF-8, UTF-16 or Windows-1252 text, or a mix of them. Save it as UTF-8."
            ) from None
        log.warning("%s, line %d: not UTF-8, so it is read as Windows-1252.", name, line)
        text = data.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")
