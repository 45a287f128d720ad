"""Finding a GGUF model and the heads beside it. Names follow those of published repositories."""

import json
import shutil

import pytest
from huggingface_hub import constants

import foretell
from foretell import ForetellError
from foretell.checkpoints.gguf import lm_studio
from foretell.checkpoints.gguf.file_names import choose, heads_for
from foretell.runtime.catalog import cached_models

import ggufs
import handmade
import hubs
from handmade import ENDS, QWEN35, QWEN35_SIZES, guesses, logprobs, write

NAME = "owner/m-GGUF"
OTHERS = "mmproj-m-Q8_0 MTP/mtp-m-Q8_0 eagle3-m-Q4_K_M dflash-m-Q8_0 dspark-m-Q4_0 imatrix_unsloth"


def files(names):
    return [f"{name}.gguf" for name in names.split()]


@pytest.mark.parametrize(
    ("there", "wanted", "chosen"),
    [
        ("m-BF16 m-Q4_K_M m-Q8_0", None, "m-Q4_K_M"),
        ("m-BF16 m-Q4_0 m-Q8_0", None, "m-Q8_0"),
        ("m-Q4_0 m-Q6_K", None, "m-Q4_0"),
        ("m-Q4_0 m-Q8_0", "q4_0", "m-Q4_0"),
        ("m-Q8_0 m-UD-Q4_K_M", None, "m-UD-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_M", "UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_XL", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m-BF16 m-F16", "F16", "m-F16"),
        ("m-MXFP4_MOE m-Q8_0", "MXFP4_MOE", "m-MXFP4_MOE"),
        ("m-q4_k_m-00001-of-00002 m-q4_k_m-00002-of-00002 m-q4_k_m", "Q4_K_M", "m-q4_k_m"),
        ("Q8_0/m-Q8_0-00002-of-00002 m-Q2_K", "Q8_0", "Q8_0/m-Q8_0-00001-of-00002"),
        ("m-MTP-Q4_K_M m-MTP-Q8_0", None, "m-MTP-Q4_K_M"),
        ("m-imatrix-Q4_K_M m.imatrix", None, "m-imatrix-Q4_K_M"),
        ("m-Q8_0", "MTP/mtp-m-Q8_0.gguf", "MTP/mtp-m-Q8_0"),
    ],
)
def test_which_file_a_name_means(there, wanted, chosen):
    assert choose(NAME, files(f"{there} {OTHERS}"), wanted) == f"{chosen}.gguf"


@pytest.mark.parametrize(
    ("there", "wanted", "cause"),
    [
        ("m-BF16 m-Q4_K_M", "F16", "no F16; it has BF16, Q4_K_M$"),
        ("m-Q4_K_M", "Q8_0", "no Q8_0"),
        ("a-Q4_K_M b-Q4_K_M", None, "several files for Q4_K_M; it has a-Q4_K_M.gguf, b-"),
        ("a-Q4_0 b-Q6_K", None, "no Q4_K_M; it has Q4_0, Q6_K"),
    ],
)
def test_no_other_model_is_taken_in_its_place(there, wanted, cause):
    with pytest.raises(ForetellError, match=cause):
        choose(NAME, files(f"{there} {OTHERS}"), wanted)


@pytest.mark.parametrize(
    ("model", "there", "head"),
    [
        ("m-Q4_K_M", "MTP/mtp-m-BF16 MTP/mtp-m-Q4_0 MTP/mtp-m-Q8_0", "MTP/mtp-m-Q4_0"),
        ("m-BF16", "mtp-m-BF16 mtp-m-Q4_0 mtp-m-Q8_0", "mtp-m-Q8_0"),
        ("m-qat-UD-Q4_K_XL", "other-Q8_0 mtp-other-Q4_0 mtp-m", "mtp-m"),
        ("m-Q4_K_M", "other-Q8_0 mtp-other-Q4_0", None),
        ("renamed", "mtp-m-Q8_0", "mtp-m-Q8_0"),
        ("m-Q4_K_M", "m-mtp-Q4_K_M", None),  # as large, so the same model with its head inside
    ],
)
def test_which_head_goes_with_a_model(model, there, head):
    sizes = dict.fromkeys(files(f"{model} {there}"), 100)
    assert heads_for(f"{model}.gguf", sizes, "mtp")[:1] == files(head or "")


@pytest.fixture
def repository(hub, tmp_path):
    hub.folder = tmp_path / "gguf"
    hub.folder.mkdir()
    return hub.folder


def test_only_the_quantization_asked_for_is_downloaded(hub, repository, reference):
    parts = handmade.split(reference, repository / "Q4_K_M")
    for file in files("m.q8_0 m-Q4_K_S mmproj-m-Q8_0 mtp-m-Q8_0"):
        ggufs.save(reference, repository / file)
    for name in (NAME, f"{NAME}:Q8_0", f"{NAME}:q4_k_m"):
        assert logprobs(name) == logprobs(parts[0])
    assert hub.asked == {"m.q8_0.gguf", *(f"Q4_K_M/{part.name}" for part in parts)}


def test_a_cached_file_outlives_its_commit(hub, repository, monkeypatch):
    right = logprobs(write(repository / "m-Q4_K_M.gguf"))
    write(repository / "m-Q8_0.gguf", ENDS | handmade.block(0))
    assert logprobs(f"{NAME}:Q4_K_M") == right
    hub.commit = "2" * 40
    assert logprobs(f"{NAME}:Q8_0") != right
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert logprobs(f"{NAME}:Q4_K_M") == logprobs(NAME) == right
    assert [each.name for each in cached_models()] == [f"{NAME}:Q4_K_M", f"{NAME}:Q8_0"]


def test_another_branchs_file_is_not_taken_for_that_of_main(hub, repository):
    write(repository / "m-Q4_K_M.gguf", ENDS | handmade.block(0))
    foretell.load(NAME, revision="other", draft=None).close()
    hub.commit = "2" * 40
    right = logprobs(write(repository / "m-Q4_K_M.gguf"))
    assert logprobs(NAME) == right


def test_the_default_is_the_repositorys_and_needs_no_network(hub, repository, monkeypatch):
    narrow = logprobs(write(repository / "m-Q4_0.gguf", ENDS | handmade.block(0)))
    wide = logprobs(write(repository / "m-Q8_0.gguf"))
    assert logprobs(f"{NAME}:Q4_0") == narrow
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert logprobs(NAME) == narrow
    assert logprobs(NAME) == wide
    hub.requests.clear()
    assert (logprobs(NAME), hub.requests) == (wide, [])


@pytest.fixture
def qwen(repository):
    """A model, and its head in a second file as the converter writes one with --mtp."""
    tensors, sizes = handmade.mtp_head()
    write(repository.parent / "both.gguf", QWEN35 | tensors, "qwen35", sizes)
    head = write(repository / "MTP/mtp-m-Q8_0.gguf", ENDS | tensors, "qwen35", sizes)
    return write(repository / "m-Q4_K_M.gguf", QWEN35, "qwen35", QWEN35_SIZES), head


def test_a_head_guesses_alike_beside_its_model_and_inside_it(qwen, tmp_path):
    assert guesses(*qwen) == guesses(tmp_path / "both.gguf", "self:mtp")


def test_a_head_beside_a_model_is_its_draft(qwen, hub, monkeypatch):
    model, head = qwen
    assert foretell.load(model).draft == f"{head}+lookup"
    foretell.load(NAME, draft=None).close()
    assert hub.asked == {model.name}
    expected = f"{NAME}:MTP/{head.name}+lookup"
    assert foretell.load(NAME).draft == expected
    hub.requests.clear()
    assert (foretell.load(NAME).draft, hub.requests) == (expected, [])
    assert [(each.name, each.draft) for each in cached_models()] == [(f"{NAME}:Q4_K_M", expected)]


def test_a_head_is_no_model_and_fits_no_other(qwen, tmp_path):
    model, head = qwen
    with pytest.raises(ForetellError, match="is a draft head: give it as `draft`"):
        foretell.load(head)
    tensors, sizes = handmade.mtp_head(64)  # it has fewer tensors than its model has layers
    write(head, tensors, "qwen35", sizes)
    with pytest.raises(ForetellError, match="it follows 64 layers, not 2"):
        foretell.load(model, draft=str(head))


@pytest.mark.parametrize("pointed", [False, True])
def test_lm_studios_models_are_found_where_it_has_moved_them(tmp_path, monkeypatch, pointed):
    hubs.use_own_stores(tmp_path, monkeypatch)
    model = write(tmp_path / "disk/owner/m-GGUF/m-Q4_K_M.gguf")
    for file in files("mmproj-F16 mtp-m-Q8_0"):
        shutil.copy(model, model.with_name(file))
    (home := tmp_path / ("elsewhere" if pointed else ".lmstudio")).mkdir()
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{home}\r\n" * pointed)
    for damaged in ("{", "[]", '{"downloadsFolder": null}', '{"downloadsFolder": ""}'):
        (home / "settings.json").write_text(damaged)
        assert not list(lm_studio.models())
    settings = json.dumps({"downloadsFolder": str(tmp_path / "disk")})
    (home / "settings.json").write_text(settings, "utf-8-sig")
    assert [(each.name, each.backend) for each in cached_models()] == [(str(model), "native")]
