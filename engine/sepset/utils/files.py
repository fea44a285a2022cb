"""Byte-level file access: decompression, text decoding and atomic replacement."""

import contextlib
import errno
import io
import os
import re

from sepset.errors import FormatError

type FilePath = str | os.PathLike[str]
MAX_DECOMPRESSED_BYTES = 256 * 2**20
"""The limit on the content of a gzipped file, which protects against decompression bombs."""
ENCODING_ADVICE = "Save the file as UTF-8 text, or pass encoding=."
ESCAPED_BYTE = "[\udc80-\udcff]"
"""A pattern for the lone surrogate that errors="surrogateescape" substitutes for an invalid byte."""
_SURROGATE_ESCAPE_OFFSET = 0xDC00
_GZIP_MAGIC = b"\x1f\x8b"
_PERMISSION_BITS = 0o777


def write_file_atomically(path: FilePath, content: bytes) -> None:
    """Replace the file at `path` atomically, and compress `content` if the name ends in `.gz`."""
    file_name = os.fspath(path)
    try:
        if file_name.lower().endswith(".gz"):
            content = _compress_gzip(content)
        _write_file(file_name, content)
    except FormatError as error:
        raise FormatError(f"Cannot write {file_name}: {error}") from None
    except OSError as error:
        # The original error may name the temporary file.
        raise OSError(error.errno, error.strerror, file_name) from None


def unpacked(path: FilePath, encoding: str | None = None) -> bytes:
    """Read the bytes of a file, and decompress them if they are gzipped.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    encoding : str, optional
        The encoding of the file. If it is given, the content is converted to UTF-8.

    Returns
    -------
    bytes
        The content of the file.

    Raises
    ------
    FormatError
        If the gzip data is damaged or exceeds 256 MiB when decompressed, or the content is invalid in `encoding`.
    OSError
        If the file cannot be opened.
    """
    with io.FileIO(os.fspath(path)) as file:
        content = file.readall()
    if content.startswith(_GZIP_MAGIC):
        content = _decompress_gzip(content)
    if encoding is None:
        return content
    text = decode(content, encoding, "Check the file's encoding, and pass encoding=.")
    # A byte-order mark overrides an XML declaration, which would still name the original encoding.
    is_xml = text.lstrip().startswith("<?xml")
    return text.encode("utf-8-sig" if is_xml else "utf-8")


def decode(content: bytes, encoding: str = "UTF-8", advice: str = ENCODING_ADVICE, *, errors: str = "strict") -> str:
    """Decode the bytes of a text file, remove any byte-order mark, and convert line endings to line feeds.

    Parameters
    ----------
    content : bytes
        The content of the file.
    encoding : str, default "UTF-8"
        The encoding of `content`.
    advice : str, optional
        The last sentence of an error message. By default, it advises saving the file as UTF-8.
    errors : str, default "strict"
        The error handler of `bytes.decode`. With "surrogateescape", invalid bytes are harmless in the sections that a
        reader skips.

    Returns
    -------
    str
        The decoded text.

    Raises
    ------
    FormatError
        If `encoding` is unknown, or `content` has an invalid byte or a zero byte. The message names the line.
    """
    try:
        text = content.decode(encoding, errors).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        problem = f"the byte {content[error.start]:#04x} is not valid in the {encoding} encoding."
        raise FormatError(f"line {line_number}: {problem} {advice}") from None
    except LookupError:
        raise FormatError(f"{encoding!r} is not the name of an encoding.") from None
    if "\0" in text:
        raise line_error(text, text.index("\0"), f"a zero byte means UTF-16 or binary data. {advice}")
    if "\r" in text:
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return text


def line_error(text: str, offset: int, problem: str) -> FormatError:
    """Build an error that names the line of a character.

    Parameters
    ----------
    text : str
        The text of the file.
    offset : int
        The index in `text` of the character at which the error occurs.
    problem : str
        A description of the error.

    Returns
    -------
    FormatError
        The error, for the caller to raise. It also names the first byte that could not be decoded, if any.
    """
    line_number = text.count("\n", 0, offset) + 1
    escape_match = None if text.isascii() or "\0" in text else re.search(ESCAPED_BYTE, text)
    if escape_match:
        byte_line_number = text.count("\n", 0, escape_match.start()) + 1
        byte = ord(escape_match[0]) - _SURROGATE_ESCAPE_OFFSET
        problem += (
            f" The byte {byte:#04x} on line {byte_line_number} is not valid in the UTF-8 encoding. {ENCODING_ADVICE}"
        )
    return FormatError(f"line {line_number}: {problem}")


def _decompress_gzip(compressed_content: bytes) -> bytes:
    import gzip
    import zlib

    try:
        with gzip.open(io.BytesIO(compressed_content)) as file:
            content = file.read(MAX_DECOMPRESSED_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"its gzip data is damaged or truncated: {error}.") from None
    _check_decompressed_size(content)
    return content


def _compress_gzip(content: bytes) -> bytes:
    import gzip

    _check_decompressed_size(content)
    return gzip.compress(content, compresslevel=6, mtime=0)


def _check_decompressed_size(content: bytes) -> None:
    if len(content) > MAX_DECOMPRESSED_BYTES:
        raise FormatError(
            f"it decompresses to more than {MAX_DECOMPRESSED_BYTES // 2**20} MiB, the limit for gzipped files. "
            "Uncompressed files have no limit."
        )


def _write_file(path: str, content: bytes) -> None:
    if not os.path.exists(path):
        _replace_file(os.path.realpath(path), content, None)
    elif not os.path.isfile(path):
        # A pipe or a device must not be replaced by a regular file.
        with open(path, "wb") as file:
            file.write(content)
    elif os.access(path, os.W_OK):
        _replace_file(os.path.realpath(path), content, os.stat(path).st_mode & _PERMISSION_BITS)
    else:
        # Renaming another file over it would bypass its write protection.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def _replace_file(target_path: str, content: bytes, mode: int | None) -> None:
    """Write `content` to a temporary file with the permissions `mode`, and rename it to `target_path`."""
    temporary_path = os.path.join(os.path.dirname(target_path), f".sepset-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            if mode is not None:
                os.chmod(temporary_path, mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary_path)
