"""What a notebook shows."""

import json
import math
import re
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import moejax
from moejax.display import explorers, markup
from tests.support.models import LOPSIDED, SMALL, tensor_bytes, tensor_table, tensor_type
from tests.support.tiny import Gained

HOSTILE = ["</script>", '"><img src=x onerror=alert(1)>', "&lt;", "$x^$", "\u202e", "\n  "]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.data = [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.data = self.data or json.loads(dict(attributes).get("data-json") or "null")

    def handle_data(self, text):
        if self.tags[-1] not in ("style", "script"):
            self.texts.append(text)


def test_a_packed_model_is_one_screen_of_true_counts(lm):
    shapes = {name: shape for name, _, shape in tensor_table(LOPSIDED)}
    count = sum(map(math.prod, shapes.values()))
    size = sum(tensor_bytes(n, shape, tensor_type(n, shape, "Q4_K_M", 2)).nbytes for n, shape in shapes.items())
    lines = str(lm.model).splitlines()
    assert lines[0] == f"Qwen3MoeModel: {count:,} parameters in {size / 1e6:.3g} MB"
    assert len(lines) < 30
    assert re.search(r"\nlayers.0-1 +Qwen3MoeLayer", repr(lm.model))
    assert re.search(r"down_proj +10 x 256 x 512 +Q4_K, Q6_K", repr(lm.model))
    assert lines[0] in Page(lm._repr_html_()).texts


def test_a_summary_has_all_that_was_done_to_a_model_on_any_mesh(anywhere):
    count = sum(math.prod(shape) for *_, shape in tensor_table(SMALL))
    view = anywhere.swap(r"layers\.2\.mlp$", Gained).lora(2, match="attn_k\\.").route(2, top_p=0.5)
    text = repr(view.edit("keys", lambda x, at: x, [0, 1]).model)
    assert f"{count + 1:,} parameters" in text
    assert f"rank 2 on 3 weights, with {3 * 2 * (96 + 32)} more parameters" in text
    assert ("data=2, expert=4" in text) == bool(anywhere.mesh)
    for part in ("2 of 10 for each token", "steered", "keys in layers 0-1", "Gained", "F32 + LoRA", "layers.1 "):
        assert part in text


def test_a_tree_without_its_arrays_can_be_shown(lm):
    assert "0 parameters" in repr(jax.tree.map(lambda _: None, lm.model.layers[0]))
    assert repr(jax.eval_shape(lambda model: model, lm.model)) == repr(lm.model)
    assert repr(moejax.nn.Linear(3, 5)).startswith("Linear: 15 parameters")


def test_the_text_is_coloured_by_each_tokens_heaviest_expert(small, tmp_path):
    view = small.edit("expert_weights", lambda x, at: x[..., ::-1])
    trace = view.trace(["xyz", "de"])
    page = Page(trace.show(layers=2, max_tokens=4).html)
    want = trace["expert_ids", 2][trace.mask][:4, ::-1]
    assert (page.data["layers"], page.data["experts"]) == ([2], [want.tolist()])
    assert page.texts[1:9] == [text for token, own in zip("xyzd", want, strict=True) for text in (token, str(own[0]))]
    assert "first 4 of 5 tokens" in page.texts[-1]
    trace.show().save(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().endswith(trace._repr_html_())
    assert not re.search(r"https?:|src=|url\(|@import", trace._repr_html_())


def test_any_text_stays_text(small):
    experts, weights = np.zeros((1, len(HOSTILE), 1), int), np.ones((1, len(HOSTILE), 1))
    patterns = [np.tri(len(HOSTILE))[:, None]]
    for view in (
        explorers.routing([HOSTILE], [0], experts, weights, ""),
        explorers.attention(HOSTILE, [0], patterns, ""),
    ):
        page = Page(view.html)
        assert (page.tags.count("script"), page.tags.count("img")) == (1, 0)
        assert {*HOSTILE[:4], "\\u202e", "↵  "} <= set(page.texts)
    text = "".join(HOSTILE)
    for result in (moejax.logit_lens(small, text), moejax.expert_contexts(small, text, 0)):
        assert not {"img", "script"} & set(Page(result._repr_html_()).tags)


def test_a_view_past_its_limit_is_refused(small, monkeypatch):
    monkeypatch.setattr(markup, "_MOST_NUMBERS", 100)
    with pytest.raises(moejax.MoejaxError, match="choose fewer layers or tokens"):
        small.trace("abcde", "attention").show_attention()


def test_plots_draw_on_the_axes_that_are_given_and_name_the_tokens(small):
    trace, figure = small.trace("a$^$", "attention"), Figure()
    routing, attention, lens, stats = figure.subplots(1, 4)
    assert trace.plot(routing, layers=[2]) is trace.plot_attention(0, 3, ax=attention) is figure
    moejax.logit_lens(small, "a$^$").plot(lens)
    moejax.expert_stats(small, "a b c").plot(stats, layers=2)
    for axes in (routing, attention, lens):
        assert [label.get_text() for label in axes.get_xticklabels()] == list("a$^$")
    assert [text.get_text() for text in routing.texts] == list(map(str, trace["expert_ids", 2][:, 0]))
    np.testing.assert_array_equal(attention.images[0].get_array(), trace["attention", 0][:, 3])
    assert [label.get_text() for label in stats.get_yticklabels()] == ["2"]


def test_routing_changes_are_left_out_between_different_k(small):
    text = "Experts stay packed, whatever is done."
    assert moejax.compare(small.route(2), small, text).routing_changes is None
    assert moejax.compare(small, small, text).routing_changes == 0
