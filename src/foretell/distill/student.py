"""A draft with a LoRA that is being trained."""

from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from foretell.backends.layers import LayerChoice
from foretell.backends.torch.loading import has_cuda, load_module
from foretell.backends.torch.model import context_of
from foretell.backends.torch.variants import variant
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.distill.lessons import Lesson

_RANK = 32
_LEARNING_RATE = 7e-4
_MOST_TOKENS = 2048  # of a lesson, which loses its start; this bounds the memory of a step


class Student:
    """PEFT adapts the whole model, so that its names fit the base. Only the chosen layers run."""

    def __init__(
        self, base: Checkpoint, layers: LayerChoice, start: Adapter | None, device: str, seed: int
    ) -> None:
        on_cuda = device.startswith("cuda") or (device == "auto" and has_cuda())
        module = load_module(base, device, "bf16" if on_cuda else "f32")
        torch.manual_seed(seed)
        self._adapted: Any = (
            peft.PeftModel.from_pretrained(module, start.folder.path, is_trainable=True)
            if start
            else peft.get_peft_model(module, _lora(module, base.name, layers))
        )
        self._module = variant(self._adapted.get_base_model(), base.name, layers, None)
        self._tokens = min(_MOST_TOKENS, context_of(module.config.get_text_config()))
        self._known = module.get_input_embeddings().num_embeddings
        self._weights = [each for each in self._module.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, betas=(0.9, 0.99), weight_decay=0)
        self.steps = 0

    def learn(self, lesson: Lesson, pace: float) -> float:
        """One step, at `pace` times the full learning rate. Returns the divergence in nats."""
        own = self._logits(lesson).log_softmax(-1)
        best, logprobs = (
            torch.tensor(rows[-len(own) :], device=own.device)
            for rows in (lesson.best, lesson.logprobs)
        )
        # The target's output layer may be padded with ids that the draft lacks.
        wanted = logprobs.softmax(-1) * (best < own.shape[-1])
        given = own.gather(-1, best.clamp(max=own.shape[-1] - 1))
        loss = torch.nn.functional.kl_div(given, wanted, reduction="batchmean")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._optimizer.param_groups[0]["lr"] = pace * _LEARNING_RATE
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1
        return loss.item()

    @torch.no_grad()
    def hits(self, lesson: Lesson) -> list[bool]:
        """Whether its best guess at each token of the answer is the target's."""
        guesses = self._logits(lesson).argmax(-1).tolist()
        pairs = zip(guesses, lesson.best[-len(guesses) :], strict=True)
        return [guess == best[0] for guess, best in pairs]

    def save(self, path: Path) -> None:
        """All that training needs to go on."""
        tensors = {"steps": torch.tensor(self.steps)}
        for index, weights in enumerate(self._weights):
            state = {"weights": weights.detach(), **self._optimizer.state[weights]}
            tensors |= {f"{index}.{name}": tensor for name, tensor in state.items()}
        safetensors.torch.save_file(tensors, path)

    def restore(self, path: Path) -> None:
        tensors = safetensors.torch.load_file(path)
        self.steps = int(tensors.pop("steps"))
        states: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            index, name = key.split(".")
            states.setdefault(int(index), {})[name] = tensor
        for number, weights in enumerate(self._weights):
            weights.detach().copy_(states[number].pop("weights"))
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})

    def save_adapter(self, folder: Path, base: str) -> None:
        self._adapted.active_peft_config.base_model_name_or_path = base
        self._adapted.save_pretrained(folder, save_embedding_layers=False)

    def _logits(self, lesson: Lesson) -> torch.Tensor:
        """[place in the answer, token], for as much of the answer's end as fits."""
        tokens = [*lesson.prompt, *lesson.answer[:-1]][-self._tokens :]
        count = min(len(lesson.answer), len(tokens))
        inputs = torch.tensor([tokens], device=self._module.device)
        inputs = inputs.where(inputs < self._known, 0)
        outputs = self._module(input_ids=inputs, use_cache=False, logits_to_keep=count)
        logits: torch.Tensor = outputs.logits[0, -count:].float()
        return logits


def _lora(module: Any, name: str, layers: LayerChoice) -> peft.LoraConfig:
    """On every linear layer that runs, but the output layer."""
    running = {id(weights) for weights in variant(module, name, layers, None).parameters()}
    linears = {
        path: part
        for path, part in module.named_modules()
        if isinstance(part, torch.nn.Linear | Conv1D)
        and id(part.weight) in running
        and part is not module.get_output_embeddings()
    }
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=_RANK,
        lora_alpha=_RANK,
        target_modules=list(linears),
        fan_in_fan_out=any(isinstance(part, Conv1D) for part in linears.values()),
    )
