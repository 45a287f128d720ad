"""`foretell cache`."""

import time
from itertools import groupby
from typing import Annotated

from typer import Option

from foretell.cli.terminal import note, print_table
from foretell.core.cache_folder import CacheFolder
from foretell.core.checks import size_of
from foretell.core.errors import ForetellError


def cache(clear: Annotated[bool, Option("--clear", help="Delete it all.")] = False) -> None:
    """Show the prompts that are kept on disk, by model."""
    folder = CacheFolder()
    files = folder.files()
    total = size_of(sum(each.size for each in files))
    if not files:
        print(f"No prompt is kept in {folder.path}")
    elif clear:
        for each in files:
            folder.remove(each.path)
        if any(each.path.exists() for each in files):
            raise ForetellError(f"some files in {folder.path} could not be deleted")
        note(f"Deleted {total} from {folder.path}")
    else:
        rows = []
        files.sort(key=lambda each: each.path.parent)
        for model, group in groupby(files, lambda each: each.path.parent.name):
            times, sizes, _ = zip(*group, strict=True)
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(times) / 1e9))
            rows.append([model.rpartition("-")[0], size_of(sum(sizes)), used])
        print_table(f"{total} in {folder.path}", ["model", "size", "last used"], rows)
