"""A draft with a LoRA that is being trained."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import peft
import peft.helpers
import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from foretell.backends.layers import LayerChoice
from foretell.backends.torch.loading import has_cuda, load_module
from foretell.backends.torch.model import context_of
from foretell.backends.torch.variants import variant
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.distill.evaluation import Evaluation, evaluate
from foretell.distill.examples import Example
from foretell.distill.loss import loss
from foretell.distill.muon import Muon

_RANK = 32
_STEP_SIZE = 2e-4
_MOST_TOKENS = 2048  # of an example, which loses its start; this bounds the memory of a step


class Trainer:
    """PEFT adapts the whole model, so that its names fit the base. Only the chosen layers run."""

    def __init__(
        self, base: Checkpoint, layers: LayerChoice, start: Adapter | None, device: str, seed: int
    ) -> None:
        self._in_bf16 = _is_fast_in_bf16(device)
        module = load_module(base, device, "bf16" if self._in_bf16 else "f32")
        torch.manual_seed(seed)
        self._adapted: Any = (
            peft.PeftModel.from_pretrained(module, start.folder.path, is_trainable=True)
            if start
            else peft.get_peft_model(module, _lora(module, base.name, layers))
        )
        self._module = variant(self._adapted.get_base_model(), base.name, layers, None)
        self._tokens = min(_MOST_TOKENS, context_of(module.config.get_text_config()))
        self._known = module.get_input_embeddings().num_embeddings
        self._optimizer = Muon([each for each in self._module.parameters() if each.requires_grad])
        self.steps = 0

    def step(self, example: Example, rate: float) -> float:
        """One step, at `rate` times the full size. Returns the loss."""
        total, places = self._loss(example)
        total.backward()  # a sum, so that every token counts alike, however long its answer
        self._optimizer.step(rate * _STEP_SIZE)
        self.steps += 1
        return total.item() / places

    @torch.no_grad()
    def evaluate(self, examples: Iterable[Example], gamma: int) -> Evaluation:
        def hits(example: Example) -> list[bool]:
            guesses = self._logits(*self._fitted(example)).argmax(-1).tolist()
            pairs = zip(guesses, example.best[-len(guesses) :], strict=True)
            return [guess == best[0] for guess, best in pairs]

        return evaluate(map(hits, examples), gamma)

    def save(self, path: Path) -> None:
        """All that training needs to go on."""
        tensors = {"steps": torch.tensor(self.steps), **self._optimizer.state}
        safetensors.torch.save_file(tensors, path)

    def restore(self, path: Path) -> None:
        tensors = safetensors.torch.load_file(path)
        self.steps = int(tensors["steps"])
        for name, tensor in self._optimizer.state.items():
            tensor.copy_(tensors[name])

    def save_adapter(self, folder: Path, base: str) -> None:
        self._adapted.active_peft_config.base_model_name_or_path = base
        self._adapted.save_pretrained(folder, save_embedding_layers=False)

    def _loss(self, example: Example) -> tuple[torch.Tensor, int]:
        """Its sum, and over how many places."""
        tokens, count = self._fitted(example)
        wanted = self._wanted(example, range(-count, 0))
        return count * loss(self._logits(tokens, count), *wanted), count

    def _fitted(self, example: Example) -> tuple[list[int], int]:
        """As much of its end as fits, and how many of those tokens come before an answer's."""
        tokens = [*example.prompt, *example.answer[:-1]][-self._tokens :]
        return tokens, min(len(example.answer), len(tokens))

    def _wanted(self, example: Example, places: Sequence[int]) -> list[torch.Tensor]:
        """The target's likeliest tokens at these places of the answer, and their logprobs."""
        return [
            torch.tensor([rows[place] for place in places], device=self._module.device)
            for rows in (example.best, example.logprobs)
        ]

    def _logits(self, tokens: Sequence[int], count: int, **layout: Any) -> torch.Tensor:
        """[place, token], after the last `count` tokens alone."""
        inputs = torch.tensor([tokens], device=self._module.device)
        inputs = inputs.where(inputs < self._known, 0)
        # Given a count, transformers would slice, and torch would then copy the output layer.
        places = torch.arange(len(tokens) - count, len(tokens), device=inputs.device)
        with (  # the LoRA is kept in f32, since its steps are too small for bf16 to hold
            torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._in_bf16),
            peft.helpers.disable_input_dtype_casting(self._module),
        ):
            outputs = self._module(
                input_ids=inputs, use_cache=False, logits_to_keep=places, **layout
            )
        logits: torch.Tensor = outputs.logits.squeeze(0)[-count:]
        return logits


def _is_fast_in_bf16(device: str) -> bool:
    if device.startswith("cuda") or (device == "auto" and has_cuda()):
        return True
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _lora(module: Any, name: str, layers: LayerChoice) -> peft.LoraConfig:
    """On every linear layer that runs, but the output layer and Mamba's last (PEFT refuses it)."""
    running = {id(weights) for weights in variant(module, name, layers, None).parameters()}
    linears = {
        path: part
        for path, part in module.named_modules()
        if isinstance(part, torch.nn.Linear | Conv1D)
        and id(part.weight) in running
        and part is not module.get_output_embeddings()
        and not path.endswith(("mixer.out_proj", "mamba.out_proj"))
    }
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=_RANK,
        lora_alpha=_RANK,
        target_modules=list(linears),
        fan_in_fan_out=any(isinstance(part, Conv1D) for part in linears.values()),
    )
