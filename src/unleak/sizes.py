"""A number of bytes, as every sentence and table writes it."""

from rich.filesize import decimal


def size(nbytes: int) -> str:
    return decimal(nbytes, precision=1).replace(" bytes", " B")
