"""The model that is timed.

Only its weights are its own. Its tokenizer is one word for each row, so that any model can be given
prompts of an exact length, and has the control tags.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from random import Random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from forkwise.bench.names import GOAL_SHAPE, GOALS, PROMPT_TOKENS
from forkwise.configs.schema import Engine
from forkwise.data.trace import Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.cpu import library
from forkwise.models.load import load_model
from forkwise.models.precision import best_device, compute_dtype, move_to_device
from forkwise.models.shapes import SHAPES
from forkwise.models.support import enable_trees

_END = "</s>"


@dataclass
class Subject:
    name: str  # a shape, a folder or a Hub id
    engine: Engine
    repeats: int = 3
    prompt_tokens: int = PROMPT_TOKENS
    progress: Callable[[int, int], None] = lambda done, total: None

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.engine)

    def describe(self) -> str:
        cuda = torch.cuda.is_available()
        device = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} CPU threads"
        lacking = "" if cuda or library.native else ", without the C kernels"
        return f"{self.name} in {str(self.dtype).removeprefix('torch.')} on {device}{lacking}"

    def goal(self, entry: str) -> float | None:
        subject = self.name, self.dtype, best_device().type, self.prompt_tokens
        usual = GOAL_SHAPE, torch.float32, "cpu", PROMPT_TOKENS
        return GOALS.get(entry) if subject == usual else None

    @cached_property
    def weights(self) -> PreTrainedModel:
        """The model in float32 on the CPU. Whoever runs or changes it takes a copy."""
        if self.name in SHAPES:
            torch.manual_seed(0)
            config = AutoConfig.for_model(**SHAPES[self.name], max_position_embeddings=32768)
            model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
        else:
            model = load_model(self.name)[0]
        model.generation_config = GenerationConfig(eos_token_id=0, pad_token_id=0)
        model.eval()
        return model

    @cached_property
    def vocabulary(self) -> ModelVocabulary:
        return self.words(tags=True)

    def words(self, *, tags: bool) -> ModelVocabulary:
        rows = self.weights.config.get_text_config().vocab_size
        special = [tag.value for tag in Tag] * tags
        words = [_END, *map(str, range(1, rows - len(special))), *special]
        backend = Tokenizer(models.WordLevel({word: row for row, word in enumerate(words)}))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token=_END, pad_token=_END
        )
        tokenizer.add_tokens(list(special), special_tokens=True)
        return ModelVocabulary(tokenizer)

    def text(self, tokens: int, rng: Random) -> str:
        rows = self.weights.config.get_text_config().vocab_size
        return " ".join(str(rng.randrange(1, rows - len(Tag))) for _ in range(tokens))

    def stock(self, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Copy the model to the device, to run as plain transformers runs it."""
        model = deepcopy(self.weights)
        move_to_device(model, dtype or self.dtype, best_device())
        return model

    def ours(self, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Copy the model to the device, with tree attention."""
        model = deepcopy(self.weights)
        enable_trees(model)
        move_to_device(model, dtype or self.dtype, best_device())
        return model
