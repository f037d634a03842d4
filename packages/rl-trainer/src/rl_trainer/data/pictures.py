"""Finds a row's images and videos, and reads them. Nothing is ever fetched."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import reprlib
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_config import ConfigError

MAX_PIXELS = 50_000_000
_FRAMES_PER_SECOND = 2.0
_PLACEHOLDER = re.compile("<(image|video)>")
_SOURCES = ("bytes", "image", "path", "url", "image_url")
# Rows may share a PIL image, which reads its file at its first use.
_SHARED = threading.Lock()

Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Pictures:
    """In the prompt's order. An image or a frame is a path, a file's bytes, or a PIL image."""

    images: list[Any]
    videos: list[tuple[list[Any], float]]
    """Frames, and how many of them make a second."""

    def read(self, origin: str) -> tuple[list[Any], list[tuple[list[Any], float]]]:
        videos = [([_read(frame, origin).convert("RGB") for frame in frames], fps) for frames, fps in self.videos]
        return [_read(image, origin) for image in self.images], videos

    def examine(self, origin: str) -> tuple[tuple[Any, ...], str]:
        """Reads all. Returns what decides their number of tokens, and a checksum of their pixels."""
        (images, videos), digest = self.read(origin), hashlib.sha256()
        for image in [*images, *(frame for frames, _ in videos for frame in frames)]:
            digest.update(image.convert("RGBA").tobytes() if image.palette else image.tobytes())
        shapes = (*(image.size for image in images), *((frames[0].size, len(frames), fps) for frames, fps in videos))
        return shapes, digest.hexdigest()[:16]


def with_pictures(prompt: Any, images: Any, videos: Any, source: str) -> tuple[Any, Pictures | None]:
    """The prompt with a bare block for each picture, and as text where a message has none. Raises `ValueError`.

    `images` and `videos` are the row's cells: [] if one is empty, and None if there is no such column.
    """
    if images is None and videos is None and not (isinstance(prompt, list) and any(map(_has_blocks, prompt))):
        return prompt, None
    if not isinstance(prompt, str | list):
        return prompt, None
    if isinstance(videos, list) and videos and not (isinstance(videos[0], list) or _is_video(videos[0])):
        videos = [videos]
    cells = {"image": images, "video": videos}
    left = {kind: list(x) if isinstance(x, list | tuple) else [] if x is None else [x] for kind, x in cells.items()}
    counts, found = {kind: len(items) for kind, items in left.items()}, {"image": [], "video": list[Any]()}
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not all(isinstance(message, dict) for message in messages):
        return prompt, None
    contents = [_blocks(message.get("content"), cells) for message in messages]
    users = [blocks for message, blocks in zip(messages, contents, strict=True) if message.get("role") == "user"]
    for kind in ("video", "image"):
        wanted = sum(block == {"type": kind} for blocks in contents for block in blocks)
        if not wanted and users:
            users[0][:0] = [{"type": kind}] * counts[kind]
        elif wanted != counts[kind]:
            raise ValueError(f"the prompt has {wanted} places for {kind}s (<{kind}>), but the row has {counts[kind]}")
    result = []
    for message, blocks in zip(messages, contents, strict=True):
        if all(block["type"] == "text" for block in blocks):
            result.append(message | {"content": "".join(block["text"] for block in blocks)} if blocks else message)
            continue
        for block in (block for block in blocks if block["type"] != "text"):
            found[block["type"]].append(block if len(block) > 1 else left[block["type"]].pop(0))
        result.append(message | {"content": [b if b["type"] == "text" else {"type": b["type"]} for b in blocks]})
    if not any(found.values()):
        return prompt if isinstance(prompt, str) else result, None
    folder = Path(source).parent if os.path.isabs(source) else Path.cwd()
    return result, Pictures([_item(x, folder) for x in found["image"]], [_video(x, folder) for x in found["video"]])


def _has_blocks(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), list)


def _is_video(value: Any) -> bool:
    return isinstance(value, dict) and value.get("video") is not None


def _blocks(content: Any, cells: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        blocks, start = list[dict[str, Any]](), 0
        for match in (match for match in _PLACEHOLDER.finditer(content) if cells[match[1]] is not None):
            blocks += [{"type": "text", "text": content[start : match.start()]}, {"type": match[1]}]
            start = match.end()
        return [block for block in (*blocks, {"type": "text", "text": content[start:]}) if block.get("text") != ""]
    blocks = []
    for given in content if isinstance(content, list) else ():
        # Parquet gives each block the fields of all.
        block = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
        if block.get("type") == "text" and isinstance(block.get("text"), str):
            blocks += _blocks(block["text"], cells)
        elif block.get("type") in ("image", "image_url", "video"):
            blocks.append(block | {"type": block["type"].removesuffix("_url")})
        else:
            raise ValueError(f"a block of content must be of type text, image or video, not {reprlib.repr(given)}")
    return blocks


def _video(given: Any, folder: Path) -> tuple[list[Any], float]:
    frames, fps = (given["video"], given.get("fps")) if _is_video(given) else (given, None)
    if _is_video(given):
        _refuse_others(given, ("video", "fps"))
    if not (isinstance(frames, list) and frames and (fps is None or (isinstance(fps, int | float) and fps > 0))):
        raise ValueError(f"a video must be a list of frames, or {{video: frames, fps: 2}}, not {reprlib.repr(given)}")
    return [_item(frame, folder) for frame in frames], fps or _FRAMES_PER_SECOND


def _item(given: Any, folder: Path) -> Any:
    if isinstance(given, dict):
        _refuse_others(given, _SOURCES)
        return _item(next((given[key] for key in _SOURCES if given.get(key) is not None), None), folder)
    if isinstance(given, str | os.PathLike):
        if re.match(r"\w+://|data:", name := str(given).removeprefix("file://")):
            raise ValueError(f"{reprlib.repr(name)} is a URL, and nothing is fetched. Give a file's path or bytes")
        return folder / os.path.expanduser(name)
    if not (isinstance(given, bytes) or hasattr(given, "getexif")):
        raise ValueError(f"an image must be a path, a PIL image, or have `bytes` or `path`, not {reprlib.repr(given)}")
    return given


def _refuse_others(given: dict[str, Any], known: tuple[str, ...]) -> None:
    if others := [key for key, value in given.items() if value is not None and key not in (*known, "type")]:
        raise ValueError(f"a picture's own `{others[0]}` is not supported. Sizes are set for all in model.processor")


def _read(item: Any, origin: str) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    name = f"the image {item}" if isinstance(item, Path) else "an image"
    try:
        if isinstance(item, Path) and not item.is_file():
            raise OSError("There is no such file. If the column holds no pictures, set data.image_key to ''")
        with open(item, "rb") if isinstance(item, Path) else io.BytesIO(item if type(item) is bytes else b"") as file:
            # Some of PIL's other readers start programs.
            formats = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
            image = item if isinstance(item, Image.Image) else Image.open(file, formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"It has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
            with _SHARED if image is item else contextlib.nullcontext():
                return ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        problem = "It is no PNG, JPEG, WebP, GIF, BMP or TIFF file. A video is given as a list of its frames"
    except Image.DecompressionBombError:
        problem = f"It has far more pixels than the limit of {MAX_PIXELS:,}"
    except (OSError, ValueError, SyntaxError) as error:
        problem = str(error).rstrip(".")
    raise ConfigError(f"{origin}: can't read {name}. {problem}.")
