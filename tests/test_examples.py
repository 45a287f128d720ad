import re
import runpy
import sys
from pathlib import Path

import peft
import pytest

import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_example_has_guesses_accepted_and_rejected(
    script, target, draft, tmp_path, monkeypatch, capsys
):
    (tmp_path / "questions.jsonl").write_text('{"question": "What is 6 times 7?"}\n')
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(tiny.model(), lora).save_pretrained(tmp_path)
    skipping = [tmp_path / "questions.jsonl", "--model", target, "--skip", 2, "--adapter", tmp_path]
    narrow = tiny.model()
    narrow.lm_head.weight.data[4:] = 0  # with a handful of tokens to write, it repeats itself
    copying = [tiny.save(narrow, tmp_path / "narrow")]
    arguments = {"prompt_lookup": copying, "layer_skip_lora": skipping}
    monkeypatch.setattr(
        sys, "argv", list(map(str, [script, *arguments.get(script.stem, [target, draft])]))
    )
    runpy.run_path(str(script))
    accepted, drafted = map(int, re.findall(r"(\d+) of (\d+)", capsys.readouterr().out)[-1])
    assert 0 < accepted < drafted
