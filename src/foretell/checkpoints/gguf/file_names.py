"""What the names of GGUF files say: which are models, their parts and their quantizations.

The rules are llama.cpp's, since publishers name their files for it.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath

from foretell.core.errors import ForetellError

DEFAULTS = ("Q4_K_M", "Q8_0")  # where no quantization is named, the first that there is
HEAD_KINDS = ("mtp", "dspark", "dflash", "eagle3")  # as in mtp-NAME.gguf

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|(?:MX|NV)FP4)(?![a-z0-9])", re.IGNORECASE
)
_HEAD = re.compile(f"({'|'.join(HEAD_KINDS)})-")  # Name-MTP-Q8_0.gguf is a whole model
_MOST_HEAD_BITS = 8  # a wider one would be rounded on loading


def parts_of(file: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (found := _PART.search(file)) or not int(found[2]):
        return [file]
    return [_PART.sub(f"-{n:05}-of-{found[2]}", file) for n in range(1, int(found[2]) + 1)]


def quantization_of(file: str) -> str:
    """Such as Q4_K_M, or the file's own name if it says none."""
    found = _QUANTIZATION.findall(file)
    return str(found[-1]).upper() if found else PurePath(file).name


def bits_of(file: str) -> int | None:
    """The number in its quantization's name."""
    found = re.search(r"\d+", "".join(_QUANTIZATION.findall(file)[-1:]))
    return int(found[0]) if found else None


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each. Draft heads count only where there is nothing else."""
    weights = _weights_among(files)
    return [file for file in weights if not _HEAD.search(PurePath(file).name)] or weights


def choose(name: str, files: Collection[str], wanted: str | None) -> str:
    """The first file of the model. `wanted` is a quantization, or the name of a file."""
    if len(found := matching(files, wanted)) == 1:
        return found[0]
    there = found or sorted(set(map(quantization_of, models_among(files))))
    problem = f"{'several files for' if found else 'no'} {wanted or DEFAULTS[0]}"
    raise ForetellError(f"{name} has {problem}; it has {', '.join(there) or 'no GGUF file'}")


def matching(files: Collection[str], wanted: str | None) -> list[str]:
    """A model that is there both whole and in parts is taken whole."""
    models = models_among(files)
    if not wanted:
        usual = next(filter(None, (matching(files, each) for each in DEFAULTS)), [])
        return usual or (models[:1] if _is_one_model(models) else [])
    tag = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}[.-]", re.IGNORECASE)
    found = (
        [file for file in _weights_among(files) if file.upper() == wanted.upper()]
        or [file for file in models if quantization_of(file).upper() == wanted.upper()]
        or [file for file in models if tag.search(file)]  # such as UD-Q4_K_M for Q4_K_M
    )
    whole = [file for file in found if not _PART.search(file)]
    return whole if whole and _is_one_model(found) else found


def label_of(file: str, files: Collection[str]) -> str:
    """The shortest thing for which `choose` gives this file."""
    return quantization_of(file) if matching(files, quantization_of(file)) == [file] else file


def heads_for(model: str, sizes: Mapping[str, int], kind: str) -> list[str]:
    """The draft heads of that kind among the files around a model, nearest in bits first."""
    models, bits = models_among(sizes), min(bits_of(model) or _MOST_HEAD_BITS, _MOST_HEAD_BITS)

    def size(file: str) -> int:
        return sum(sizes.get(part, 0) for part in parts_of(file))

    def is_its_head(file: str) -> bool:
        before, found, _ = PurePath(file).name.partition(f"{kind}-")
        is_whole_model = before and 2 * size(file) > size(model)  # as Name-mtp-Q8_0.gguf can be
        is_named_for_it = _stem(PurePath(file).name.replace(found, "")) in _stem(model)
        return bool(found) and not is_whole_model and (is_named_for_it or _is_one_model(models))

    heads = (file for file in _weights_among(sizes) if file not in models and is_its_head(file))
    return sorted(heads, key=lambda file: (abs((bits_of(file) or bits) - bits), size(file)))


def _weights_among(files: Iterable[str]) -> list[str]:
    """Without vision projectors and importance matrices. Name-imatrix-Q4_K_M.gguf is a model."""

    def holds_weights(name: str) -> bool:
        is_matrix = "imatrix" in name and not bits_of(name)
        return name.endswith(".gguf") and "mmproj" not in name and not is_matrix

    return sorted({parts_of(f)[0] for f in files if holds_weights(PurePath(f).name.lower())})


def _stem(file: str) -> str:
    """The model's name alone."""
    return _QUANTIZATION.sub("", PurePath(_PART.sub("", file)).stem).lower().strip("-._")


def _is_one_model(files: Iterable[str]) -> bool:
    return len(set(map(_stem, files))) == 1
