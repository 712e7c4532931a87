"""lm-eval's three kinds of request, on the engine. Long inputs are cut as its Hugging Face backend cuts them."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from sqlitedict import SqliteDict

from moejax.api.language_model import LanguageModel
from moejax.api.loading import load
from moejax.api.prompts import make_request
from moejax.checkpoints.identity import model_identity
from moejax.digests import digest
from moejax.errors import ContextError, MoejaxError
from moejax.inference.generation import DEFAULT_SLOTS
from moejax.inference.reply import Reply, Request
from moejax.text.harmony import Channels, last_message
from moejax.text.markers import END_THINK
from moejax.text.message import has_turns, opens_reasoning, opens_with_reasoning
from moejax.text.tokenizer import template_variables
from moejax.version import __version__


def use_own_table(answers: SqliteDict, name: str) -> None:
    """Points lm-eval's open database at a table of this name, in the same file.

    lm-eval looks answers up by their requests alone, so in one table a second model would get the first one's.
    """
    SqliteDict(answers.filename, tablename=name).close()  # which creates it
    answers.tablename = name


_UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
_TOKENS_OF_AN_ANSWER = 256  # lm-eval's default


@register_model("moejax")
class MoejaxLM(TemplateLM):
    """A model for lm-evaluation-harness.

    Args:
        pretrained: A `LanguageModel`, or a source for `moejax.load`, whose keywords are `**loading`.
        enable_thinking, template: As for `LanguageModel.prepare`.
        think_end_token: The text after which an answer begins, for a model that does not write `</think>`.
        max_batch_size: The size of an "auto" batch.
        device: Ignored.
    """

    def __init__(
        self,
        pretrained: LanguageModel | str | os.PathLike[str],
        batch_size: int | str = DEFAULT_SLOTS,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        seed: int = 0,
        device: str | None = None,  # lm-eval passes these two to every model
        max_batch_size: int | None = None,
        template: Mapping[str, Any] | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LanguageModel) and loading:
            raise MoejaxError(f"{', '.join(loading)} cannot be given with a model that is loaded already")
        self.lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        self._slots = (max_batch_size or DEFAULT_SLOTS) if str(batch_size).startswith("auto") else int(batch_size)
        self._session, self._seed = self.lm._session(), seed
        self._template = template_variables(template, enable_thinking=enable_thinking)
        self._think_end = (
            self.lm.tokenizer.decode(think_end_token) if isinstance(think_end_token, int) else think_end_token
        )
        self.max_length = self._session.runner.limit
        # Which tasks sample, and how long their answers are, is for lm-eval to say. The checkpoint says how to sample.
        stated = {name: value for name, value in self.lm._sampling.items() if not name.startswith("max_")}
        defaults = _UNFILTERED | stated | {"temperature": stated.get("temperature") or 1.0}
        reader = self.lm._reader(self._session.runner)
        self._reader = replace(reader, defaults=defaults, tokens_of_raw_text=_TOKENS_OF_AN_ANSWER)

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """lm-eval calls this as it opens the database of `use_cache`."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            model = [model_identity(self._session.runner.model), self.tokenizer_name, sorted(self.lm._end_ids)]
            settings = [self._reader.defaults, self.max_length, self._seed, self._think_end]
            use_own_table(cache_hook.dbdict, f"moejax_{digest([__version__, model, settings])}")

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
        return f"moejax-{digest([self.lm.tokenizer._serialise(), self._template])[:16]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.lm.tokenizer.encode(string, add_bos=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open."""
        apply = self.lm.tokenizer.apply_chat_template
        return apply(chat_history, template=self._template, continue_final_message=not add_generation_prompt)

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
        tokenizer = self.lm.tokenizer
        for _texts, context, continuation in requests:
            if last_message(tokenizer, context) and Channels(tokenizer, context).in_header:
                raise MoejaxError(
                    "the prompt ends in a message's header, so the answers would be scored as the name of a channel; "
                    "run the task without a chat template"
                )
            if opens_reasoning(tokenizer, context) and END_THINK not in tokenizer.decode(continuation):
                raise MoejaxError(
                    "the prompt opens the model's reasoning, so the answers would be scored as its first thoughts; "
                    "give enable_thinking=False, or run the task without a chat template"
                )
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

    def _to_generate(self, context: str, given: dict[str, Any], seed: int) -> tuple[Request, list[str]]:
        """The request, and the task's stop strings."""
        settings: dict[str, Any] = {"seed": seed, **normalize_gen_kwargs(given, default_max_gen_toks=0)}
        until, stated = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
        until = until or list(self._reader.defaults.get("stop", ()))
        if (count := stated or _TOKENS_OF_AN_ANSWER) >= self.max_length:
            raise ContextError(f"the task wants {count:,} tokens, too many for the context of {self.max_length:,}")
        if not settings.pop("do_sample"):
            settings["temperature"] = 0
        ids = self.tok_encode(context)[count - self.max_length :] or [self.prefix_token_id]
        stop = [] if self._think_end else until  # there is no telling beforehand whether that token will come
        request = make_request(self._reader, ids, max_tokens=stated or None, stop=stop, **settings)
        return replace(request, chat=True), until

    def _answer(self, reply: Reply, until: list[str]) -> str:
        """Reasoning is never the answer, even if it is all there is."""
        text = self.lm.tokenizer.decode(reply.token_ids) if self._think_end else "".join(reply.pieces)
        if (end := self._think_end or END_THINK) in text:  # some models write only the closing tag
            return str(postprocess_generated_text(text, until, end))
        # Raw text may only have shown the tag, and then the model ends its reply without closing it.
        only_shown = reply.finish_reason == "stop" and not has_turns(self.lm.tokenizer, reply.request.prompt)
        if opens_with_reasoning(text) or (reply.thinking and not only_shown):
            return ""
        return str(postprocess_generated_text(text, until, self._think_end))

    def _replies(self, requests: list[Request]) -> list[Reply]:
        """Where nothing opened the reasoning, a stop string may strike just after it. Those replies are made again."""
        replies = self._session.answer(requests, self._slots, "Generating")
        early = [
            index
            for index, reply in enumerate(replies)
            if reply.request.stop and reply.message()["content"].rstrip().endswith(END_THINK)
        ]
        again = self._session.answer([replace(requests[index], stop=()) for index in early], self._slots, "Generating")
        for index, reply in zip(early, again, strict=True):
            replies[index] = reply
        return replies

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Each request has a seed of its own."""
        asked = [
            self._to_generate(each.args[0], each.args[1], self._seed + index) for index, each in enumerate(requests)
        ]
        replies = self._replies([request for request, _ in asked])
        answers = [self._answer(reply, until) for reply, (_, until) in zip(replies, asked, strict=True)]
        if cut := sum(
            not text and reply.finish_reason == "length" for text, reply in zip(answers, replies, strict=True)
        ):
            advice = "raise the task's max_gen_toks or the context, or give enable_thinking=False"
            warnings.warn(
                f"{cut:,} of {len(replies):,} replies were cut off before their answers; {advice}", stacklevel=2
            )
        return answers
