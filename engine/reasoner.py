"""A model that answers questions with threads."""

import os
from collections.abc import Callable, Container, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import is_dataclass, replace
from random import Random
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from forkwise.configs.schema import InferenceConfig
from forkwise.configs.validate import check_values
from forkwise.data.problems import Problem
from forkwise.data.response import Prompt, Response, build_response, turns_of
from forkwise.data.trace import Ids, Thread, Trace
from forkwise.engine.decoder import Decoder, RequestError
from forkwise.engine.episode import FixedFork, Sampling, sampling_temperature
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.remote.decoder import RemoteDecoder
from forkwise.engine.scheduler import Scheduler
from forkwise.errors import UserError, suggest
from forkwise.models.context import check_prompts, context_length
from forkwise.models.cpu.transformer import runs_natively
from forkwise.models.load import load_model, load_model_config, load_vocabulary
from forkwise.models.metadata import read_metadata
from forkwise.models.precision import best_device, compute_dtype, move_to_device
from forkwise.models.support import enable_trees

_LOAD_SECTIONS = ("engine", "server", "template")  # changing one of these reloads the model

Watch = Callable[[Callable[[], Thread]], None]  # called each step, with a getter of the tree
Questions = dict[int, tuple[Ids, Sampling]]  # each prompt and how to sample from it, by index
Answer = tuple[int, Trace, float]  # a question's index, its trace and the seconds that it took


class Reasoner:
    """A model folder or Hub id, loaded with the settings that it carries, and then `settings`.

    Each of `settings` is a `key=value`, and each of `sections` replaces a whole section of
    `InferenceConfig`. With `server.url`, no weight is read.
    """

    def __init__(
        self, model: str | os.PathLike[str], *settings: str, seed: int = 0, **sections: Any
    ) -> None:
        self.name = os.fspath(model)
        metadata = read_metadata(self.name)
        self.tasks = metadata.tasks  # the options of each task that it was trained on, latest last
        self.inference = _overridden(metadata.inference, settings, sections)
        self.weights: PreTrainedModel | None = None
        self.served_model: str | None = None  # its name on the server, if there is one
        self._rng = Random(seed)
        self._reads_bfloat16 = False  # as it is stored, with no float32 copy
        self._load()

    def using(self, *settings: str, seed: int | None = None, **sections: Any) -> Self:
        """Return a reasoner with the same weights and other settings, given as to `Reasoner`."""
        other = copy(self)
        other._rng = self._rng if seed is None else Random(seed)
        other.inference = _overridden(self.inference, settings, sections)
        if any(
            getattr(other.inference, key) != getattr(self.inference, key) for key in _LOAD_SECTIONS
        ):
            other._load()
        return other

    def check_prompts(self, problems: Sequence[Problem]) -> None:
        check_prompts(problems, self.config, self.vocabulary)

    def generate(
        self,
        question: Prompt,
        *,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        watch: Watch | None = None,
    ) -> Response:
        """Answer a question, or a conversation of `(role, text)` turns.

        The temperature is by default 0, which is greedy, or 1 if `top_p` or `top_k` is set.
        """
        return self.generate_batch(
            [question], temperature=temperature, top_p=top_p, top_k=top_k, watch=watch
        )[0]

    def generate_batch(
        self,
        questions: Sequence[Prompt],
        *,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        batch_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        watch: Watch | None = None,
        fixed: FixedFork | None = None,
    ) -> list[Response]:
        """Answer several questions, all or `batch_size` at a time, their threads in one batch."""
        responses: dict[int, Response] = {}
        for index, response in self.as_completed(
            questions,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            batch_size=batch_size,
            watch=watch,
            fixed=fixed,
        ):
            responses[index] = response
            if progress:
                progress(len(responses), len(questions))
        return [responses[index] for index in range(len(questions))]

    def as_completed(
        self,
        questions: Sequence[Prompt],
        *,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        batch_size: int | None = None,
        watch: Watch | None = None,
        fixed: FixedFork | None = None,
        skip: Container[int] = (),
    ) -> Iterator[tuple[int, Response]]:
        """Yield each response as soon as it ends, with the index of its question.

        The questions at the indices in `skip` are not answered. They still use up their seeds, so
        the others get the same answers either way.
        """
        if batch_size is not None and batch_size < 1:
            raise UserError(f"the batch size must be 1 or more, not {batch_size}")
        temperature = sampling_temperature(temperature, top_p, top_k)
        if fixed and fixed.tag not in self.vocabulary.ids:
            raise UserError(f"{self.name} has no {fixed.tag} tag, so it cannot be made to fork")
        seeds = [self._rng.getrandbits(60) for _ in questions]
        asked = {
            index: (
                self.vocabulary.conversation(turns_of(question)),
                Sampling(seeds[index], temperature, fixed=fixed, top_p=top_p, top_k=top_k),
            )
            for index, question in enumerate(questions)
            if index not in skip
        }
        hardware = self.inference.latency
        for index, trace, seconds in self._answer(asked, batch_size, watch):
            yield index, build_response(questions[index], trace, self.vocabulary, hardware, seconds)

    def complete(self, prompts: Sequence[Ids], max_tokens: int, batch_size: int) -> list[Trace]:
        """Continue each of these token sequences at a temperature of 1, with no chat template."""
        asked = {
            index: (prompt, Sampling(self._rng.getrandbits(60), 1.0, max_tokens))
            for index, prompt in enumerate(prompts)
        }
        traces = {index: trace for index, trace, _ in self._answer(asked, batch_size, None)}
        return [traces[index] for index in asked]

    def _answer(
        self, questions: Questions, batch_size: int | None, watch: Watch | None
    ) -> Iterator[Answer]:
        scheduler = self.scheduler(decoder := self._take_decoder())
        indices = {scheduler.prepare(*question): index for index, question in questions.items()}
        first = next(iter(indices), None)
        try:
            for ended in scheduler.steps(indices, batch_size):
                if watch and first:
                    watch(lambda: scheduler.so_far(first.root))
                for episode in ended:
                    yield indices.pop(episode), episode.trace(), episode.seconds
        except RequestError:
            scheduler.cancel_all()
            raise
        self._idle_decoders.append(decoder)  # not if interrupted: it would still hold requests

    def scheduler(self, decoder: Decoder | None = None) -> Scheduler:
        rules, workers = self.inference.threads, self.inference.latency.workers
        if self.inference.server.url and rules.join == "cache":
            raise UserError("threads.join=cache joins KV caches, which a server cannot do")
        decoder = decoder or self._take_decoder()
        return Scheduler(decoder, self.vocabulary, rules, workers=workers, mask_limits=True)

    def _load(self) -> None:
        if self.inference.server.url:
            self.weights, self.config = None, load_model_config(self.name)
        elif self.weights is None or self.weights.dtype != self._dtype():
            self.weights = self._load_weights()
            self.config = self.weights.config
        self.vocabulary = load_vocabulary(self.name, self.config, self.inference.template)
        self._idle_decoders = [self._new_decoder()]  # reused, for CUDA graphs or connections

    def _load_weights(self) -> PreTrainedModel:
        weights = load_model(self.name, None)[0]  # memory-mapped until each is cast
        enable_trees(weights)
        halved = all(weight.dtype is torch.bfloat16 for weight in weights.parameters())
        self._reads_bfloat16 = halved and best_device().type == "cpu" and runs_natively(weights)
        move_to_device(weights, self._dtype(), best_device())
        return weights

    def _dtype(self) -> torch.dtype:
        """Choose how to hold the weights. The C library gets float32's results from bfloat16."""
        if self._reads_bfloat16 and self.inference.engine.dtype == "auto":
            return torch.bfloat16
        return compute_dtype(self.inference.engine)

    def _take_decoder(self) -> Decoder:
        return self._idle_decoders.pop() if self._idle_decoders else self._new_decoder()

    def _new_decoder(self) -> Decoder:
        if self.weights is not None:
            return LocalDecoder(self.weights, self.vocabulary, engine=self.inference.engine)
        from forkwise.engine.remote.openai import CompletionsBackend

        rows = self.config.get_text_config().vocab_size
        # A tokenizer is not safe to use from two threads.
        backend = CompletionsBackend(
            self.inference.server, self.name, deepcopy(self.vocabulary), rows
        )
        self.served_model = backend.model
        context = context_length(self.config) - backend.unusable_tokens
        return RemoteDecoder(backend, context, self.vocabulary.never_sampled(rows))


def _overridden(
    inference: InferenceConfig, settings: Sequence[str], sections: dict[str, Any]
) -> InferenceConfig:
    if settings:
        from forkwise.configs.load import override  # the engine itself runs without OmegaConf

        inference = override(inference, settings)
    for name, section in sections.items():
        if name not in vars(inference):
            raise UserError(f"'{name}' is no section of settings. {suggest(name, vars(inference))}")
        if not isinstance(section, kind := type(getattr(inference, name))):
            raise UserError(f"{name} must be a {kind.__name__}, not {section!r}")
        if is_dataclass(section):
            check_values(section, f"{name}.")
    return replace(inference, **sections)
