"""lm-eval's three kinds of request, on the engine. Long inputs are cut as its Hugging Face backend cuts them."""

import os
from collections.abc import Sequence
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from moejax.api.language_model import LanguageModel
from moejax.api.loading import load
from moejax.errors import ContextError, MoejaxError
from moejax.inference.generation import DEFAULT_SLOTS
from moejax.inference.reply import Request
from moejax.model.fingerprint import digest

_UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
_MARK = "\0moejax\0"


@register_model("moejax")
class MoejaxLM(TemplateLM):
    """`pretrained` is a loaded model, or what `moejax.load` takes, with its keywords."""

    def __init__(
        self,
        pretrained: LanguageModel | str | os.PathLike[str],
        batch_size: int | str = DEFAULT_SLOTS,
        enable_thinking: bool = True,
        think_end_token: str | None = None,
        seed: int = 0,
        device: str | None = None,  # lm-eval passes these two to every model
        max_batch_size: int | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LanguageModel) and loading:
            raise MoejaxError(f"{', '.join(loading)} cannot be given with a model that is loaded already")
        self.lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        self._slots = (max_batch_size or DEFAULT_SLOTS) if str(batch_size).startswith("auto") else int(batch_size)
        self._session, self._thinking, self._seed = self.lm._session(), enable_thinking, seed
        self.max_length, self._think_end = self._session.runner.limit, think_end_token

    @property
    def eot_token_id(self) -> int:
        if self.lm.tokenizer.eos_id is None:
            raise MoejaxError("lm-eval needs a tokenizer that names its end token")
        return self.lm.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.lm.tokenizer.bos_id is None else self.lm.tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        return f"moejax-{digest([self.lm.tokenizer._serialise(), self._thinking])[:16]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.lm.tokenizer.encode(string, add_bos=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open."""
        *earlier, last = chat_history
        messages = chat_history if add_generation_prompt else [*earlier, last | {"content": last["content"] + _MARK}]
        text = self.lm.tokenizer.apply_chat_template(messages, None, self._thinking, add_generation_prompt)
        return text.partition(_MARK)[0]

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        requests = []
        for context, continuation in pairs:
            if len(continuation) > self.max_length:
                raise ContextError(f"{len(continuation):,} tokens are too many to score in {self.max_length:,}")
            ids = (context + continuation)[-self.max_length - 1 :]
            requests.append(
                Request(ids, alternatives=1, score_from=len(ids) - len(continuation) if continuation else None)
            )
        return [
            (
                sum(s.logprob for s in reply.prompt_scores),
                all(s.token == s.likeliest[0][0] for s in reply.prompt_scores),
            )
            for reply in self._session.answer(requests, self._slots, "Scoring")
        ]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, *_ids), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, rolling))

        by_text = [windows(*request.args) for request in requests]
        scores = iter(self._score([window for each in by_text for window in each]))
        return [sum(logprob for logprob, _ in islice(scores, len(each))) for each in by_text]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Sampling is unfiltered unless the task says otherwise. Each request has a seed of its own."""
        asked = []
        for index, (context, given) in enumerate(request.args for request in requests):
            settings: Any = dict(normalize_gen_kwargs(given))
            stop, count = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
            if count >= self.max_length:
                raise ContextError(f"the task wants {count:,} tokens, too many for the context of {self.max_length:,}")
            greedy = {} if settings.pop("do_sample") else {"temperature": 0}
            settings = _UNFILTERED | {"seed": self._seed + index} | settings | greedy
            ids = self.tok_encode(context)[count - self.max_length :] or [self.prefix_token_id]
            asked.append(self.lm._request(self._session, ids, max_tokens=count, stop=stop, **settings))
        texts = ["".join(reply.pieces) for reply in self._session.answer(asked, self._slots, "Generating")]
        return [postprocess_generated_text(text, None, self._think_end) for text in texts]
