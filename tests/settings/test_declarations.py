"""What is declared once agrees wherever it shows."""

import inspect
from dataclasses import asdict, fields
from pathlib import Path

import pytest

import foretell
from foretell import ForetellError
from foretell.core.sampling import Sampling
from foretell.prompts.columns import Columns
from foretell.prompts.rows import make_row
from foretell.server.completions import CompletionBody
from foretell.settings.declaration import Place, declared
from foretell.settings.options import Options
from foretell.settings.spec import EngineConfig, ModelSpec

SETTINGS = declared(Options)
NUMBERS = [name for name in asdict(Sampling()) if name in SETTINGS and SETTINGS[name].kind]
MANUAL = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_every_option_is_declared_and_in_the_manual():
    assert SETTINGS.keys() == Options.__annotations__.keys()
    assert [name for name in SETTINGS if f"`{name}`" not in MANUAL] == []


def test_load_takes_the_whole_spec_with_its_defaults():
    expected = {field.name: field.default for field in fields(ModelSpec)}
    expected |= {name: setting.default for name, setting in declared(EngineConfig).items()}
    expected |= {name: getattr(EngineConfig, name) for name in ("disk_cache", "disk_cache_size")}
    parameters = inspect.signature(foretell.load).parameters
    assert {name: each.default for name, each in parameters.items()} == expected


@pytest.mark.parametrize("name", NUMBERS)
def test_a_sampling_setting_reaches_the_sampler_from_every_place(name, llm, command):
    value = SETTINGS[name].kind(1 if SETTINGS[name].kind is int else 0.5)
    body = CompletionBody.model_validate({"prompt": "a", name: value})
    row = make_row(1, {"prompt": "a", name.upper(): str(value)}, Columns())
    for options in ({name: value}, body.options(), row.settings):
        assert getattr(llm._model.request("a", options).sampling, name) == value
    assert llm._model.request("a", {}).sampling == Sampling()
    ran = command("run", "a", "-m", "nowhere", f"--{name.replace('_', '-')}", -999)
    assert f"{name} must be" in ran.err  # before any model is looked for


def test_a_body_has_a_field_for_every_setting_of_its_place():
    assert declared(Options, Place.BODY).keys() <= CompletionBody.model_fields.keys()


@pytest.mark.parametrize(
    "setting",
    [{"draft": [5]}, {"compile": "yes"}, {"backend": None}, {"cache": "q4"}, {"max_context": 1}],
    ids=str,
)
def test_a_spec_is_checked_before_any_file_is_read(setting):
    with pytest.raises(ForetellError, match=f"{next(iter(setting))} must be"):
        ModelSpec("nowhere", **setting)
